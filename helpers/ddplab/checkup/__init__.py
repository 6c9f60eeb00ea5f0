"""`ddplab doctor`: what this machine can run, and the remedy for each thing in the way."""

from ddplab.display import show


def doctor(ranks: int | None = None) -> None:
    """Test this machine. With `ranks`, also test that so many ranks can each have a GPU."""
    from ddplab.checkup.examination import examine  # which every rank would otherwise import

    checkup = examine(ranks)
    show(checkup.text(), checkup.html())
