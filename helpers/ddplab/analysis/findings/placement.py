"""Mistakes in a script's choice of simulated GPUs."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from ddplab.analysis.diagnosis import Diagnosis, Evidence, merged, name_ranks
from ddplab.analysis.explanations import asks_for_gpu
from ddplab.analysis.findings.finding import Detector, Finding
from ddplab.analysis.history import RunHistory
from ddplab.analysis.words import counted, listed
from ddplab.trace.events import Rank, SourceLine
from ddplab.trace.placement import RanUncompiled, UsedGpu, WrongDevice

_LINES_REPORTED = 5
_DOING = {
    "tensor": "put a tensor on",
    "load": "loaded tensors onto",
    "model": "wrapped a model on",
    "nccl": "used NCCL on",
}
_CHOOSE_BY_LOCAL_RANK = "Give each rank the GPU of its local rank."
_SET_DEVICE = (
    'Call torch.cuda.set_device with the local rank first: until then, "cuda", .cuda() and '
    "NCCL's collectives of objects all mean cuda:0."
)
_OUT_OF_REACH = (
    "These GPUs are simulated, and this call asks for a real one from where the simulation doesn't "
    "reach, such as TorchScript, C++ or a spawned loader worker. Switch it off for the dry run."
)
# Each rule's cause, and its advice.
_REJECTIONS = {
    "one-device": (
        "{operation} got tensors on different devices. Real GPUs would raise an error here.",
        "Move the batch, the model and any tensor that you make to this rank's GPU. For a tensor, "
        ".to(device) returns a copy; a model moves only its parameters and registered buffers.",
    ),
    "nccl-needs-gpu": (
        "{operation} got a CPU tensor on an NCCL group. Real NCCL would raise an error here.",
        'Move it to this rank\'s GPU first, or make the group with "cpu:gloo,cuda:nccl".',
    ),
    "needs-cpu": (
        "{operation} got a tensor that is on a GPU. A real GPU would raise an error here.",
        "Only a CPU tensor can be pinned or become a NumPy array. Call .cpu() first.",
    ),
}


class PlacementDetector(Detector):
    """Compares the GPUs that the ranks of a node have used, and reports calls that CUDA rejects."""

    reads = (UsedGpu, WrongDevice, RanUncompiled)

    def __init__(self) -> None:
        self._uses: dict[Rank, list[UsedGpu]] = defaultdict(list)
        self._rejected: dict[tuple[str, SourceLine | None], dict[Rank, WrongDevice]] = {}
        self._ran_uncompiled = False

    def add(self, rank: Rank, event: UsedGpu | WrongDevice | RanUncompiled) -> None:
        if isinstance(event, UsedGpu):
            self._uses[rank].append(event)
        elif isinstance(event, WrongDevice):
            self._rejected.setdefault((event.rule, event.site), {}).setdefault(rank, event)
        else:
            self._ran_uncompiled = True

    def findings(self, history: RunHistory) -> Iterable[Finding]:
        if shared := self._shared_in_nccl():
            yield shared
        else:
            yield from self._on_anothers_gpu()
        for by_rank in list(self._rejected.values())[:_LINES_REPORTED]:
            yield _rejection(by_rank)

    def checked(self, history: RunHistory) -> Iterable[str]:
        if gpus := {(use.node, use.gpu) for uses in self._uses.values() for use in uses}:
            where = counted(len(gpus), "simulated GPU")
            how = ", with torch.compile switched off" if self._ran_uncompiled else ""
            yield f"the placement of tensors and collectives, on {where}{how}"

    def explain(self, diagnosis: Diagnosis, history: RunHistory) -> Diagnosis:
        if self._uses and diagnosis.error and asks_for_gpu(diagnosis.error):
            return replace(diagnosis, advice=_OUT_OF_REACH)
        return diagnosis

    def _shared_in_nccl(self) -> Finding | None:
        """NCCL refuses a group in which two ranks are on one GPU."""
        users: dict[tuple[int, int, str | None], dict[Rank, UsedGpu]] = defaultdict(dict)
        for rank, uses in self._uses.items():
            for use in uses:
                if use.how == "nccl":
                    users[use.node, use.gpu, use.group][rank] = use
        sharing = {
            rank: use for found in users.values() if len(found) > 1 for rank, use in found.items()
        }
        if not sharing:
            return None
        cause = (
            f"{name_ranks(sharing).capitalize()} use NCCL on a simulated GPU that another rank of "
            'the group uses too. Real NCCL would stop with "Duplicate GPU detected", or hang.'
        )
        # The line that chose the GPU is often an earlier one.
        firsts = {rank: self._first_use(rank, use.gpu) for rank, use in sharing.items()}
        earlier = {rank: use for rank, use in firsts.items() if use.site != sharing[rank].site}
        evidence = (*_rows(earlier), *_rows(sharing))
        return Finding("shared-gpu", tuple(sorted(sharing)), cause, evidence, self._advice(sharing))

    def _on_anothers_gpu(self) -> Iterator[Finding]:
        """Ranks that use a GPU which is another's. That works, and costs its memory and time."""
        owners: dict[tuple[int, int], Rank] = {}
        for hows in (("nccl", "model"), ("tensor",), ("load",)):
            for rank, uses in sorted(self._uses.items()):
                for use in uses:
                    if use.how in hows:
                        owners.setdefault((use.node, use.gpu), rank)
        guests: dict[Rank, UsedGpu] = {}
        loaders: dict[Rank, UsedGpu] = {}
        for rank, uses in self._uses.items():
            for gpu in {use.gpu for use in uses if owners[use.node, use.gpu] != rank}:
                first = self._first_use(rank, gpu)
                if first.how == "load":
                    loaders.setdefault(rank, first)
                elif self._ranks_on(first.node) <= first.gpus_on_node:  # else they have to share
                    guests.setdefault(rank, first)
        if guests:
            cause = (
                f"A simulated GPU that another rank works on is also used by {name_ranks(guests)}. "
                "Each process that uses a real one takes some of its memory and time."
            )
            ranks, advice = tuple(sorted(guests)), self._advice(guests)
            yield Finding("shared-gpu", ranks, cause, _rows(guests), advice, "caution")
        if loaders:
            cause = (
                f"Saved tensors were loaded onto another rank's simulated GPU by "
                f"{name_ranks(loaders)}. A real one would hold a copy for each rank, and may run "
                "out of memory."
            )
            advice = (
                "Tensors return to the GPU that they were saved from. Give torch.load "
                'map_location="cpu" or this rank\'s device, and send objects with CPU tensors only.'
            )
            ranks = tuple(sorted(loaders))
            yield Finding("wrong-device", ranks, cause, _rows(loaders), advice, "caution")

    def _first_use(self, rank: Rank, gpu: int) -> UsedGpu:
        return next(use for use in self._uses[rank] if use.gpu == gpu)

    def _ranks_on(self, node: int) -> int:
        return sum(uses[0].node == node for uses in self._uses.values())

    def _advice(self, uses: dict[Rank, UsedGpu]) -> str:
        first = uses[min(uses)]
        if self._ranks_on(first.node) > first.gpus_on_node:
            return "Start no more ranks on a node than it has GPUs."
        never_chose = any(use.by_default for use in uses.values())
        return _SET_DEVICE if never_chose else _CHOOSE_BY_LOCAL_RANK


def _name(gpu: int | None) -> str:
    return "cpu" if gpu is None else f"cuda:{gpu} (simulated)"


def _rows(uses: dict[Rank, UsedGpu]) -> tuple[Evidence, ...]:
    several_nodes = any(use.node for use in uses.values())
    rows = {}
    for rank, use in uses.items():
        where = _name(use.gpu) + (f" of node {use.node}" if several_nodes else "")
        rows[rank] = Evidence((rank,), f"{_DOING[use.how]} {where}", use.site)
    return merged(rows)


def _rejection(by_rank: dict[Rank, WrongDevice]) -> Finding:
    first = by_rank[min(by_rank)]
    cause, advice = _REJECTIONS[first.rule]
    rows = {
        rank: Evidence(
            (rank,), f"{event.operation} on {listed(map(_name, event.gpus))}", event.site
        )
        for rank, event in by_rank.items()
    }
    cause = "On simulated GPUs, " + cause.format(operation=first.operation)
    return Finding("wrong-device", tuple(sorted(by_rank)), cause, merged(rows), advice)
