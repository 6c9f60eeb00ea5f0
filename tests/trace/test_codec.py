from ddplab.trace.codec import Sender
from ddplab.trace.events import Returned, Waiting
from ddplab.trace.observations import Span
from ddplab.trace.pipe import Decoder, PipeSender


def test_events_keep_their_order_and_survive_any_split_of_the_stream(tmp_path):
    with (tmp_path / "pipe").open("wb") as file:
        send = PipeSender(file.fileno())
        span = send.shorthand(Span("step", 0), "phase", "start", "end", soon=True)
        waiting = send.shorthand(Waiting((), 0), "indices", "time")
        send(Returned(b""))
        span("forward", 1.0, None)
        waiting((3, 4), 2.0)
        send.soon(Span("step", 3.0, 4.0))
        send(Returned(bytes(300)))
        send._open = False  # the file closes it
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


def test_a_message_that_is_sent_in_the_middle_of_a_write_goes_with_the_next():
    batches = []

    class Interrupted(Sender):
        def write(self, items):
            if not batches:
                self("from a signal's handler")
            batches.append(items)

    send = Interrupted()
    send("first")
    send("last")
    assert batches == [["first"], ["from a signal's handler", "last"]]
