"""Running a model over a dataset: scores and outputs that equal one process's."""

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, DistributedSampler

from ddpgrade.exercises.lesson05_evaluation import cases
from ddpgrade.kit import Answer, Trial, Wrong, exercise
from ddpgrade.kit.expect import NearMiss, close, expect, expect_all, expect_type
from ddpgrade.kit.words import brief, briefly, counted

FEW_SAMPLES = "it fails when there are fewer samples than ranks."


class ForwardPass(NamedTuple):
    samples: int
    training: bool
    with_gradients: bool


_passes: list[ForwardPass] = []  # not kept on the model, so that a copy's passes count too


class Classifier(nn.Module):
    """A model with dropout that notes its forward passes."""

    def __init__(self, trial: Trial, features: int, classes: int) -> None:
        super().__init__()
        self.hidden = nn.Parameter(trial.randn(features, 16))
        self.dropout = nn.Dropout(0.5)
        self.scores = nn.Parameter(trial.randn(16, classes) / 2)

    def compute(self, inputs: Tensor, dropout: nn.Module) -> Tensor:
        return torch.matmul(dropout(torch.tanh(inputs @ self.hidden)), self.scores)

    def forward(self, inputs: Tensor) -> Tensor:
        samples = inputs.numel() // len(self.hidden)
        _passes.append(ForwardPass(samples, self.dropout.training, torch.is_grad_enabled()))
        return self.compute(inputs, self.dropout)


class PlainDataset(Dataset[tuple[Tensor, Tensor]]):
    """A dataset with only what every dataset has: a length, and one item for an index."""

    def __init__(self, inputs: Tensor, labels: Tensor) -> None:
        self._items = list(zip(inputs, labels, strict=True))

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        if isinstance(index, slice | list | range):
            raise TypeError("a dataset takes one index at a time. Use a sampler or a Subset.")
        return self._items[operator.index(index)]


class Evaluation:
    """A random model and dataset, with the `outputs` that one process gets in eval mode."""

    def __init__(self, trial: Trial, size: int, batch_size: int = 4, training: bool = True) -> None:
        features, classes = trial.randint(3, 6), trial.randint(3, 6)
        self.model = Classifier(trial, features, classes).train(training)
        inputs = trial.randn(size, features)
        self.outputs = self.model.compute(inputs, nn.Identity()).detach()
        # Mixed hits and misses, starting with a hit, so that padding moves the accuracy.
        missed = trial.randn(size) > 0
        missed[-1], missed[0] = True, False
        self.labels = (self.outputs.argmax(dim=1) + missed) % classes
        self.dataset, self.batch_size = PlainDataset(inputs, self.labels), batch_size
        self.given = cases.describe(size, trial.world_size)

    def arguments(self) -> tuple[Classifier, PlainDataset, int]:
        return self.model, self.dataset, self.batch_size


class RankEvaluation(NamedTuple):
    """What one rank returned for an `Evaluation`, and how it used the model."""

    result: Any
    passes: list[ForwardPass]
    modes: set[bool]  # each layer's `training`, afterwards


def _evaluate(answer: Answer, model: Classifier, *args: Any) -> RankEvaluation:
    _passes.clear()
    result = answer(model, *args)
    result = result.detach() if isinstance(result, Tensor) else result
    return RankEvaluation(result, list(_passes), {layer.training for layer in model.modules()})


def _judge_evaluations(
    trial: Trial, judge: Callable[[Evaluation, list[RankEvaluation]], None], usual: list[Evaluation]
) -> None:
    small = [Evaluation(trial, size) for size in cases.small_sizes(trial)]
    cases.judge_cases(
        trial, _evaluate, judge, usual, small, FEW_SAMPLES, arguments=Evaluation.arguments
    )


def _expect_eval_mode(ranks: list[RankEvaluation]) -> None:
    for rank, own in enumerate(ranks):
        if any(forward.training and forward.samples for forward in own.passes):
            raise Wrong(
                "the model runs in training mode.",
                f"On rank {rank} its dropout was on, so the outputs are partly random.",
                "Switching gradients off doesn't change the mode.",
            )


def _expect_shared_work(case: Evaluation, ranks: list[RankEvaluation]) -> None:
    share = math.ceil(len(case.dataset) / len(ranks))
    probed = "A sample that is run only to learn the output's shape counts too."
    for rank, own in enumerate(ranks):
        if (done := sum(forward.samples for forward in own.passes)) > share:
            seen = f"{case.given}, a share is at most {share}. Rank {rank} ran the model on {done}."
            raise Wrong("a rank does more than its share.", seen, probed * (done == share + 1))


def _expect_small_batches(case: Evaluation, ranks: list[RankEvaluation]) -> None:
    for rank, own in enumerate(ranks):
        most = max((forward.samples for forward in own.passes), default=0)
        seen = f"batch_size is {case.batch_size}, and rank {rank} gave the model {most} at once."
        expect(most <= case.batch_size, "a batch is too large.", seen)


@exercise(
    hints=[
        "Two things make a score inexact: a sample that counts twice, and a mean of means. Which "
        "numbers can simply be added up, over batches and then over ranks?",
        "Give the loader a sampler with no padding. Add up summed losses and numbers of hits, "
        "never means. Make the collective after the loop, since ranks have different numbers of "
        "batches, and perhaps none.",
        "Remember `model.training` and call `model.eval()`. Under `torch.no_grad()`, add each "
        'batch\'s `cross_entropy(..., reduction="sum")` and its number of hits to a tensor of two '
        "zeros. Then `all_reduce` it, restore the mode, and divide by `len(dataset)`.",
    ],
)
def exact_scores(trial: Trial) -> None:
    settings = zip(cases.dataset_sizes(trial), (4, 2, 4), (True, False, True), strict=True)
    _judge_evaluations(trial, _judge_scores, [Evaluation(trial, *each) for each in settings])


def _judge_scores(case: Evaluation, ranks: list[RankEvaluation]) -> None:
    pairs = [tuple(own.result) if isinstance(own.result, list) else own.result for own in ranks]
    wanted = "a pair of floats, (loss, accuracy)"
    expect_type(pairs, tuple, wanted)
    for rank, pair in enumerate(pairs):
        if len(pair) != 2 or not all(isinstance(value, float) for value in pair):
            seen = f"Rank {rank} returned {briefly(pair) if pair else pair}."
            raise Wrong(f"it must return {wanted}.", seen)
    _expect_eval_mode(ranks)
    _expect_shared_work(case, ranks)

    losses = nn.functional.cross_entropy(case.outputs, case.labels, reduction="none")
    hits = (case.outputs.argmax(dim=1) == case.labels).float()
    truth = (losses.mean().item(), hits.mean().item())
    if not close(pairs[0], truth) and close(pairs[0][::-1], truth):
        raise Wrong("the two are swapped.", "The loss comes first, and then the accuracy.")
    _judge_mean(case, "loss", losses, [loss for loss, _ in pairs])
    _judge_mean(case, "accuracy", hits, [accuracy for _, accuracy in pairs])
    _expect_small_batches(case, ranks)
    mode = "training" if case.model.training else "eval"
    for rank, own in enumerate(ranks):
        if any(forward.with_gradients for forward in own.passes):
            raise Wrong(
                "the model runs with gradients on.",
                f"Rank {rank} built a graph for a backward pass that never comes.",
                "Eval mode doesn't switch gradients off.",
            )
        seen = f"Rank {rank}'s model arrived in {mode} mode, and its caller counts on that."
        expect(own.modes == {case.model.training}, "it leaves the model in another mode.", seen)


def _judge_mean(case: Evaluation, name: str, values: Tensor, results: list[float]) -> None:
    truth = values.mean().item()
    if all(map(math.isnan, results)):
        seen = f"{case.given}, one process finds the {name} to be {brief(truth)}."
        raise Wrong(f"the {name} is NaN.", seen, "What is the mean of an empty shard?")
    given = f"It ran on {counted(len(results), 'rank')}, with {counted(len(values), 'sample')}."
    misses = list(_near_misses(values, len(results), case.batch_size))
    if name == "accuracy":  # any miscount gives so many hits out of all, which points to no cause
        miscounts = [hits / len(values) for hits in range(len(values) + 1)]
        misses = [miss for miss in misses if not any(close(miss.value, m) for m in miscounts)]
    expect_all(results, truth, name, given=given, near_misses=misses)


def _near_misses(values: Tensor, world_size: int, batch_size: int) -> Iterator[NearMiss]:
    """What the usual mistakes make of the mean of the samples' `values`."""
    size, ranks = len(values), range(world_size)

    def sampled(shuffle: bool) -> list[Tensor]:
        dataset: Any = range(size)
        return [values[list(DistributedSampler(dataset, world_size, r, shuffle))] for r in ranks]

    def means(parts: Tensor, mistake: str, advice: str) -> list[NearMiss]:
        """The sum of `parts`, divided by their number or by the dataset's size."""
        return [NearMiss(parts.sum() / count, mistake, advice) for count in (len(parts), size)]

    padded = sampled(shuffle=False)
    for read in map(torch.cat, (padded, sampled(shuffle=True))):
        advice = f"That is from {len(read)} reads, not {size}."
        yield from means(read, "the padding is counted.", advice)
    whole = size - size % world_size
    advice = f"That is from the first {whole} alone."
    yield from means(values[:whole], "samples are left out.", advice)
    for shards in ([values[r::world_size] for r in ranks], values.tensor_split(world_size), padded):
        yield NearMiss(
            torch.stack([shard.mean() for shard in shards]).mean(),
            "it takes the mean of the ranks' means.",
            "The shards aren't equally long. What should a longer one count for?",
        )
        batches = torch.stack([part.mean() for shard in shards for part in shard.split(batch_size)])
        advice = "A batch's mean has forgotten how many samples it stands for."
        yield from means(batches, "it adds up the batches' means.", advice)
    advice = "That is the sum over all samples."
    yield NearMiss(values.sum(), "it returns a total, not a mean.", advice)
    yield NearMiss(
        values.mean() * 100, "it returns a percentage.", "The accuracy runs from 0 to 1."
    )


@exercise(
    hints=[
        "There are three jobs: compute this rank's outputs, get everyone's, and put each in its "
        "place. What must you gather along with an output, to know where it belongs?",
        "Its sample's index. Take a shard of the indices, run the model on it in eval mode, and "
        "gather both. With no padding a shard can be empty, and then there is no output to take a "
        "shape from. With padding no shard is empty, and a repeat only overwrites its original.",
        "Take `indices = list(DistributedSampler(dataset, shuffle=False))` as the loader's "
        "sampler, and `torch.cat` the outputs. Gather the outputs and `torch.tensor(indices)`. "
        "Make a tensor with `len(dataset)` rows, and assign the gathered outputs at the gathered "
        "indices.",
    ],
)
def predict_in_order(trial: Trial) -> None:
    settings = zip(cases.dataset_sizes(trial), (4, 1, 50), strict=True)
    _judge_evaluations(trial, _judge_outputs, [Evaluation(trial, *each) for each in settings])


def _judge_outputs(case: Evaluation, ranks: list[RankEvaluation]) -> None:
    results = [own.result for own in ranks]
    expect_type(results, Tensor, "one tensor", "It has a row for each sample.")
    _expect_eval_mode(ranks)
    for rank, result in enumerate(results):
        if not close(result, case.outputs):
            raise _wrong_outputs(case.given, case.outputs, len(ranks), rank, result)
    _expect_shared_work(case, ranks)
    _expect_small_batches(case, ranks)


def _wrong_outputs(
    given: str, expected: Tensor, world_size: int, rank: int, result: Tensor
) -> Wrong:
    seen = f"{given}, one process gets {brief(expected)}. Rank {rank} returned {brief(result)}."
    if result.dim() != expected.dim() or result.shape[1:] != expected.shape[1:]:
        return Wrong("a row must be the model's whole output for one sample.", seen)
    if len(result) > len(expected):
        extra = counted(len(result) - len(expected), "row")
        padded = len(result) == world_size * math.ceil(len(expected) / world_size)
        mistake = "the padding is still there." if padded else "there are too many rows."
        return Wrong(mistake, seen, f"That is {extra} too many.")
    samples = [next((i for i, y in enumerate(expected) if close(row, y)), None) for row in result]
    if None in samples:
        return Wrong(
            "some rows are not the model's outputs.",
            f"{given}, row {samples.index(None)} of rank {rank}'s result is no sample's output.",
            "Was it never filled in, added to its repeat, or changed after the model?",
        )
    order = f"Its rows belong to samples {', '.join(map(str, samples[:12]))}"
    order += ", ..." if len(samples) > 12 else "."
    if len(result) < len(expected):
        return Wrong("outputs are missing.", seen, order)
    if lost := sorted(set(range(len(expected))) - set(samples)):
        seen = f"{given}, rank {rank}'s result has no row for sample {lost[0]}."
        advice = "Once the shards are joined, is all the padding at the end?"
        return Wrong("it cuts off real outputs and keeps padding.", seen, order, advice)
    seen = f"{given}, rank {rank} returned every output once."
    return Wrong("the outputs are not in the dataset's order.", seen, order)
