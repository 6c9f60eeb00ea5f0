from ddplab.trace.codec import Decoder, Sender
from ddplab.trace.events import Returned, Waiting
from ddplab.trace.observations import Span


def test_events_keep_their_order_and_survive_any_split_of_the_stream(tmp_path):
    with (tmp_path / "pipe").open("wb") as file:
        send = Sender(file.fileno())
        span, waiting = send.shorthand(Span, soon=True), send.shorthand(Waiting)
        send(Returned(b""))
        span("forward", 1.0, None)
        waiting((3, 4), 2.0)
        send.soon(Span("step", 3.0, 4.0))
        send(Returned(bytes(300)))
        send._fd = None  # the file closes it
    events = [
        *(Returned(b""), Span("forward", 1.0), Waiting((3, 4), 2.0)),
        *(Span("step", 3.0, 4.0), Returned(bytes(300))),
    ]
    data = (tmp_path / "pipe").read_bytes()
    for split in range(len(data)):
        decoder = Decoder()
        received = decoder.feed(data[:split]) + decoder.feed(data[split:])
        assert received == events
        assert list(map(type, received)) == list(map(type, events))
