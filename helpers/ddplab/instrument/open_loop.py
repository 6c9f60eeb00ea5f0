"""A loop over the data, from its first batch until it is reported."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ddplab.instrument.tallies import IndexTally, StreamTally
from ddplab.trace.data_loops import DataLoop
from ddplab.trace.events import Call, Group, SourceLine
from ddplab.trace.observations import ModelId


@dataclass(eq=False)
class OpenLoop:
    """What is known so far of a loop that has not been reported yet."""

    tally: IndexTally | StreamTally
    site: SourceLine | None
    number: int
    skipped: int
    began: float
    ended: float = 0.0
    iterator: Callable[[], Any] = lambda: None  # a weak reference, while the loop goes on
    batches: int = 0
    trained_batches: int = 0
    awaits_backward: bool = False
    without_grad: bool = False
    complete: bool = False
    settled: bool = False  # training has gone on, so later calls aren't about this loop
    model: ModelId | None = None
    gathered: bool = False
    combined: bool = False
    summed_over: Group | None = None
    summed_at: SourceLine | None = None

    def note_call(self, call: Call) -> None:
        """Note the first sum that follows a batch, unless the results were gathered before it."""
        if self.summed_over:
            return
        if "gather" in call.op:
            self.gathered = True
        elif call.reduction in ("SUM", "AVG") and not self.gathered:
            self.summed_over, self.summed_at = call.group, call.site

    def report(self, now: float) -> DataLoop | None:
        # A lone batch that training merely follows, as in next(iter(loader)), isn't trained on.
        trained = self.trained_batches >= (1 if self.complete else 2)
        if not (read := self.tally.summary()):
            return None
        return DataLoop(
            read=read,
            complete=self.complete,
            site=self.site,
            number=self.number,
            skipped=self.skipped,
            times=(self.began, self.ended or now),
            trained=trained,
            without_grad=self.without_grad,
            model=self.model,
            summed_over=None if trained else self.summed_over,
            summed_at=None if trained else self.summed_at,
            combined=self.combined,
        )
