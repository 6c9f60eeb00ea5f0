"""`token_batches`: a text's windows, shuffled, and dealt out to the ranks."""

from collections.abc import Iterable
from itertools import chain, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ddpgrade.kit import Answer, Trial, Wrong, exercise
from ddpgrade.kit.crashes import Crash, hangs, raised
from ddpgrade.kit.expect import expect, unless_wrong
from ddpgrade.kit.words import brief
from ddplab.plots.footprint import live_bytes

_SILENT = "Every rank has the same tokens and the same seed, so it can work out its share alone."
_CRASHES = [
    Crash(hangs, "it communicates.", _SILENT),
    Crash(
        raised("stack expects each tensor to be equal size", "is out of bounds for dimension"),
        "a window runs past the end of the tokens.",
        "A window needs `context + 1` tokens. How many whole windows does that leave?",
    ),
]


class Text(NamedTuple):
    """The answer's arguments. All tokens differ, so a row's first one tells where it starts."""

    tokens: Tensor
    context: int
    global_batch: int
    seed: int

    def __str__(self) -> str:
        return (
            f"With {len(self.tokens)} tokens, context={self.context} and "
            f"global_batch={self.global_batch}"
        )

    @property
    def windows(self) -> int:
        return (len(self.tokens) - 1) // self.context

    def order(self, windows: int) -> list[int]:
        return torch.randperm(windows, generator=torch.Generator().manual_seed(self.seed)).tolist()


class Epoch(NamedTuple):
    """What one rank's loader did."""

    batches: list[Any]
    held: int  # bytes, at its first batch
    used_global_generator: bool


def _load(answer: Answer, text: Text, most: int, weigh: bool) -> Epoch | Wrong:
    state, before = torch.get_rng_state(), live_bytes(0) if weigh else 0
    if not isinstance(loader := answer(*text), Iterable):
        return Wrong("it must yield its batches.", f"It returned {brief(loader)}.")
    batches = list(islice(loader := iter(loader), 1))
    held = live_bytes(0) - before if weigh else 0
    batches += islice(loader, most - 1)
    return Epoch(batches, held, not torch.equal(state, torch.get_rng_state()))


@exercise(
    hints=[
        "Work with the windows' numbers until the last moment. Which numbers belong to step 0, "
        "and which of those to this rank? The last window needs one token more than its inputs.",
        "There are `(len(tokens) - 1) // context` windows. Step `s` has the `global_batch` numbers "
        "from `order[s * global_batch]` on, and `[rank::world_size]` of those is a share.",
        "For each of your numbers `w`, slice `context + 1` tokens from `w * context` on. Stack the "
        "slices and call `.long()`. Yield all columns but the last, and all but the first.",
    ],
)
def token_batches(trial: Trial) -> None:
    def text(context: int, rows: int, steps: int, spare_windows: int, spare_tokens: int) -> Text:
        global_batch = rows * trial.world_size
        length = (steps * global_batch + spare_windows) * context + spare_tokens
        tokens = torch.tensor(trial.randperm(length), dtype=torch.int16)
        return Text(tokens, context, global_batch, trial.randint(1, 10**6))

    texts = [
        text(trial.randint(4, 6), 2, 3, 0, 3),
        text(trial.randint(4, 6), 3, 2, 3 * trial.world_size - 1, 2),  # nearly another batch
        text(5, 1, 4, 0, 1),  # the last window just fits
        text(5, 1, 4, 0, 0),  # and here it lacks its last target
    ]
    long = text(32, 1, 900 // trial.world_size, 0, 5)
    cases = [*((each, 10, False) for each in texts), (long, 1, True)]
    *by_text, weighed = map(unless_wrong, trial.run_each(_load, cases, crashes=_CRASHES))
    expect(not any(trial.trace), "it communicates.", _SILENT)
    for each, epochs in zip(texts, by_text, strict=True):
        _judge_order(each, [_windows_read(each, epoch, trial.world_size) for epoch in epochs])
        expect(
            not any(epoch.used_global_generator for epoch in epochs),
            "it disturbs PyTorch's global generator.",
            "Dropout draws from that one. Shuffle with a generator of your own.",
        )
    if (held := max(epoch.held for epoch in weighed)) >= long.tokens.nbytes:
        raise Wrong(
            "it copies the whole text.",
            f"The tokens take {long.tokens.nbytes:,} bytes, and at its first batch it held "
            f"{held:,} more.",
            "Pick out and convert the rows of one batch at a time.",
        )


def _windows_read(text: Text, epoch: Epoch, ranks: int) -> list[list[int]]:
    """The numbers of the windows in each of one rank's batches."""
    tokens, context = text.tokens.long(), text.context
    shape, read = (text.global_batch // ranks, context), []
    for step, batch in enumerate(epoch.batches):
        is_pair = isinstance(batch, tuple | list) and len(batch) == 2
        if not (is_pair and all(isinstance(part, Tensor) for part in batch)):
            raise Wrong("a batch must be a pair of tensors.", f"It yielded {brief(batch)}.")
        for name, part in zip(("inputs", "targets"), batch, strict=True):
            shapes = f"have the shape {list(part.shape)}, not {list(shape)}"
            seen = f"{text}, the {name} of step {step} {shapes}."
            if part.shape == (shape[0], context - 1) and step == text.windows // text.global_batch:
                raise Wrong("it uses a last window that lacks its last target.", seen)
            if part.shape == (text.global_batch, context) != shape:
                raise Wrong("every rank takes the whole global batch.", seen)
            if part.shape != shape and step == text.windows // text.global_batch:
                raise Wrong("it keeps the last, incomplete batch.", seen)
            expect(part.shape == shape, "a batch has the wrong shape.", seen)
            seen = f"Its {name} are {part.dtype}, which an embedding or a loss refuses."
            expect(part.dtype == torch.int64, "a batch must be int64.", seen)
        starts = tokens.argsort()[batch[0][:, 0].clamp(0, len(tokens) - 1)].tolist()
        for start, inputs, targets in zip(starts, *batch, strict=True):
            if start % context or not torch.equal(inputs, tokens[start : start + context]):
                seen = f"{text}, a row of inputs begins at token {start}."
                rule = "Window `w` has `context` inputs in a row, from token `w * context` on."
                raise Wrong("a row of inputs is no window.", seen, rule)
            if not torch.equal(targets, tokens[start + 1 : start + context + 1]):
                seen = f"The inputs {inputs.tolist()} have the targets {targets.tolist()}."
                raise Wrong("a target isn't the token after its input.", seen)
        read.append([start // context for start in starts])
    return read


def _judge_order(text: Text, by_rank: list[list[list[int]]]) -> None:
    size, steps = text.global_batch, text.windows // text.global_batch
    counts = [len(own) for own in by_rank]
    seen = f"{text}, there are {steps} whole global batches. The ranks yielded {counts}."
    if len(set(counts)) > 1:
        raise Wrong("the ranks get different numbers of batches.", seen, "DDP would hang.")
    order = text.order(text.windows)
    read = [sorted(chain(*shares)) for shares in zip(*by_rank, strict=True)]
    for step, windows in enumerate(read[:steps]):
        if windows == (wanted := sorted(order[step * size : (step + 1) * size])):
            continue
        seen = f"{text}, step {step} had the windows {windows}, and not {wanted}."
        if len(set(windows)) < size:
            ask = "Do all ranks shuffle alike, and does each take a share of its own?"
            raise Wrong("several ranks read the same window.", seen, ask)
        if windows == list(range(size)):
            raise Wrong("it doesn't shuffle.", seen)
        for count in (text.windows - 1, text.windows + 1, steps * size):
            if count != text.windows and read[0] == sorted(text.order(count)[:size]):
                seen = f"{text}, there are {text.windows} windows, and it shuffled {count}."
                raise Wrong("it miscounts the windows.", seen)
        ask = "Cut the shuffled order into global batches first, and share each of them out."
        raise Wrong("a step's windows aren't those that one process would read.", seen, ask)
    expect(counts[0] == steps, "it yields the wrong number of batches.", seen)
