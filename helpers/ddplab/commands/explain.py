"""`ddplab explain`: the diagnosis and findings of a job that `ddplab.record` recorded."""


def explain() -> None:
    """Diagnose a recorded job from its files, while it hangs or afterwards."""
    raise NotImplementedError
