import heapq
import pickle
import random
from itertools import accumulate

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.utils import parameters_to_vector

from ddpgrade.kit.answers import right, wrong


@right("assign_owners")
def owners_by_lightest_rank(sizes, world_size):
    heap, owners = [(0, rank) for rank in range(world_size)], [None] * len(sizes)
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        load, owners[index] = heapq.heappop(heap)
        heapq.heappush(heap, (load + sizes[index], owners[index]))
    return owners


@right("assign_owners")
def owners_in_runs(sizes, world_size):
    starts = [0, *accumulate(sizes)][:-1]
    return [start * world_size // sum(sizes) for start in starts]


@wrong("assign_owners", "deals the parameters out in turn")
def owners_in_turn(sizes, world_size):
    return [index % world_size for index in range(len(sizes))]


@wrong("assign_owners", "equally many parameters")
def owners_by_count(sizes, world_size):
    return [index * world_size // len(sizes) for index in range(len(sizes))]


@wrong("assign_owners", "in the order of `sizes`")
def owners_of_the_sorted_sizes(sizes, world_size):
    return owners_by_lightest_rank(sorted(sizes, reverse=True), world_size)


@wrong("assign_owners", "the shares are uneven")
def owners_placed_by_looking_up_the_size(sizes, world_size):
    """Equal sizes all find the first one's place."""
    by_size, owners = sorted(sizes, reverse=True), [0] * len(sizes)
    for size, owner in zip(by_size, owners_by_lightest_rank(by_size, world_size), strict=True):
        owners[sizes.index(size)] = owner
    return owners


@wrong("assign_owners", "one rank owns everything")
def owners_without_counting(sizes, world_size):
    loads = [0] * world_size
    return [loads.index(min(loads)) for _ in sizes]


@wrong("assign_owners", "disagree on who owns what")
def owners_by_chance(sizes, world_size):
    names = [random.sample(range(world_size), world_size) for _ in sizes]
    return [names[i][owner] for i, owner in enumerate(owners_in_runs(sizes, world_size))]


@wrong("assign_owners", "one owner for each parameter")
def owners_as_groups(sizes, world_size):
    owners = owners_in_runs(sizes, world_size)
    return [[i for i, owner in enumerate(owners) if owner == rank] for rank in range(world_size)]


@wrong("assign_owners", "though the job has")
def owners_among_the_jobs_ranks(sizes, world_size):
    return owners_in_runs(sizes, dist.get_world_size())


def padded(flat):
    return F.pad(flat, (0, -len(flat) % dist.get_world_size()))


def own_part(flat):
    return padded(flat).chunk(dist.get_world_size())[dist.get_rank()]


def summed_slice(flat):
    part = flat.new_empty(len(flat) // dist.get_world_size())
    dist.reduce_scatter_single(part, flat)
    return part


@right("mean_slice")
def slice_from_a_list(flat):
    parts = list(padded(flat).chunk(dist.get_world_size()))
    part = torch.empty_like(parts[0])
    dist.reduce_scatter(part, parts, op=dist.ReduceOp.AVG)
    return part


@right("mean_slice")
def slice_by_all_to_all(flat):
    received = torch.empty_like(padded(flat))
    dist.all_to_all_single(received, padded(flat))
    return received.view(dist.get_world_size(), -1).mean(0)


@right("mean_slice")
def slice_by_a_reduce_for_each_rank(flat):
    parts = [part.clone() for part in padded(flat).chunk(dist.get_world_size())]
    for rank, part in enumerate(parts):
        dist.reduce(part, dst=rank)
    return parts[dist.get_rank()] / dist.get_world_size()


def passed_on(tensor):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    handle = dist.isend(tensor, (rank + 1) % ranks)
    dist.recv(incoming := torch.empty_like(tensor), (rank - 1) % ranks)
    handle.wait()
    return incoming


@right("mean_slice")
def slice_by_half_a_ring(flat):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    parts = padded(flat).chunk(ranks)
    total = parts[rank - 1]
    for turn in range(2, ranks + 1):
        total = passed_on(total) + parts[rank - turn]
    return total / ranks


@wrong("mean_slice", "called recv")
def slice_of_a_sum_passed_round(flat):
    total = flat
    for _ in range(dist.get_world_size() - 1):
        total = passed_on(total) + flat
    return own_part(total) / dist.get_world_size()


@wrong("mean_slice", "called reduce_scatter")
def slice_of_a_whole_sum_for_each_rank(flat):
    return own_part(summed_slice(flat.repeat(dist.get_world_size()))) / dist.get_world_size()


@wrong("mean_slice", "loses digits of a float64 tensor")
def slice_in_float32(flat):
    return slice_from_a_list(flat.float()).to(flat.dtype)


@wrong("mean_slice", "different dtypes")
def slice_into_the_default_dtype(flat):
    part = torch.empty(own_part(flat).shape)
    dist.reduce_scatter_single(part, padded(flat))
    return part / dist.get_world_size()


@wrong("mean_slice", "padding isn't zero")
def slice_padded_with_ones(flat):
    return slice_from_a_list(F.pad(flat, (0, -len(flat) % dist.get_world_size()), value=1))


@wrong("mean_slice", "receives more than its slice")
def slice_of_a_whole_reduce_for_each_rank(flat):
    totals = [flat.clone() for _ in range(dist.get_world_size())]
    for rank, total in enumerate(totals):
        dist.reduce(total, dst=rank)
    return own_part(totals[dist.get_rank()]) / dist.get_world_size()


@wrong("mean_slice", "receives more than its slice")
def slice_sent_out_by_rank_zero(flat):
    total = padded(flat).clone()
    dist.reduce(total, dst=0)
    parts = total.chunk(dist.get_world_size())
    if dist.get_rank() == 0:
        for rank in range(1, len(parts)):
            dist.send(parts[rank], dst=rank)
    else:
        dist.recv(parts[0], src=0)
    return parts[0] / len(parts)


@wrong("mean_slice", "Which argument is the output")
def slice_with_swapped_arguments(flat):
    part = own_part(flat).clone()
    dist.reduce_scatter_single(padded(flat), part)
    return part / dist.get_world_size()


@wrong("mean_slice", "slices of the sum")
def slice_of_the_sum(flat):
    return summed_slice(padded(flat))


@wrong("mean_slice", "world size doesn't divide")
def slice_without_padding(flat):
    return summed_slice(flat) / dist.get_world_size()


@wrong("mean_slice", "wrong length")
def slice_with_needless_padding(flat):
    ranks = dist.get_world_size()
    return summed_slice(F.pad(flat, (0, ranks - len(flat) % ranks))) / ranks


@wrong("mean_slice", "receives more than its slice")
def slice_of_an_all_reduce(flat):
    total = flat.clone()
    dist.all_reduce(total)
    return own_part(total) / dist.get_world_size()


@wrong("mean_slice", "a slice of its own tensor")
def slice_without_a_collective(flat):
    return own_part(flat).clone()


@wrong("mean_slice", "changes its argument")
def slice_divided_in_place(flat):
    flat /= dist.get_world_size()
    return summed_slice(padded(flat))


@wrong("mean_slice", "keeps a larger tensor alive")
def slice_as_a_view(flat):
    return own_part(flat).copy_(slice_from_a_list(flat))


@right("Zero1")
class ByParameter:
    assign = staticmethod(owners_by_lightest_rank)

    def __init__(self, params, optimizer_class, **options):
        self.params = list(params)
        self.owners = self.assign([p.numel() for p in self.params], dist.get_world_size())
        self.make = lambda params: optimizer_class([{"params": params}], **options)
        self.inner = self.make(self.own())

    def pairs(self):
        return zip(self.params, self.owners, strict=True)

    def own(self):
        return [p for p, owner in self.pairs() if owner == dist.get_rank()]

    def step(self):
        self.inner.step()
        self.share()

    def share(self):
        for p, owner in self.pairs():
            dist.broadcast(p.data, src=owner)

    def zero_grad(self):
        for p in self.params:
            p.grad = None

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


@right("Zero1")
class ByFlatSlice(ByParameter):
    def __init__(self, params, optimizer_class, **options):
        self.params = list(params)
        self.shard = self.cut(self.params).clone()
        self.inner = optimizer_class([self.shard], **options)

    def cut(self, tensors):
        return own_part(parameters_to_vector(tensors).detach())

    def step(self):
        self.shard.grad = self.cut([p.grad for p in self.params])
        self.inner.step()
        self.share()

    def share(self):
        flat = self.shard.new_empty(len(self.shard) * dist.get_world_size())
        dist.all_gather_single(flat, self.shard)
        self.fill(flat)

    def fill(self, flat):
        sizes = [p.numel() for p in self.params]
        for p, values in zip(self.params, flat[: sum(sizes)].split(sizes), strict=True):
            p.data.copy_(values.view_as(p))


@right("Zero1")
class WeightsAsViewsOfOneBuffer(ByFlatSlice):
    def __init__(self, params, optimizer_class, **options):
        self.params = list(params)
        self.flat = padded(parameters_to_vector(self.params).detach())
        torch.nn.utils.vector_to_parameters(self.flat, self.params)
        self.shard = self.flat.chunk(dist.get_world_size())[dist.get_rank()]
        self.inner = optimizer_class([self.shard], **options)

    def share(self):
        dist.all_gather_single(self.flat, self.shard.clone())

    def zero_grad(self):
        for p in self.params:
            if p.grad is not None:
                p.grad.zero_()


@right("Zero1")
class SliceOfALastingFlatCopy(ByFlatSlice):
    def __init__(self, params, optimizer_class, **options):
        self.params = list(params)
        self.shard = self.cut(self.params)
        self.inner = optimizer_class([self.shard], **options)

    def zero_grad(self):
        super().zero_grad()
        self.inner.zero_grad()


@right("Zero1")
class WeightsInTheStateDict(SliceOfALastingFlatCopy):
    def state_dict(self):
        return {"weights": self.shard, "inner": self.inner.state_dict()}

    def load_state_dict(self, state):
        self.shard.copy_(state["weights"])
        self.inner.load_state_dict(state["inner"])


@right("Zero1")
class OthersGradientsDropped(ByParameter):
    """The inner optimizer knows all parameters, but makes no state for one with no gradient."""

    def own(self):
        return self.params

    def step(self):
        for p, owner in self.pairs():
            if owner != dist.get_rank():
                p.grad = None
        super().step()


@right("Zero1")
class AnOptimizerForEachParameter(torch.optim.Optimizer):
    def __init__(self, params, optimizer_class, **options):
        super().__init__(params, options)
        self.all = self.param_groups[0]["params"]
        self.owners = owners_in_runs([p.numel() for p in self.all], dist.get_world_size())
        self.inner = [
            optimizer_class([p], **options)
            for p, owner in zip(self.all, self.owners, strict=True)
            if owner == dist.get_rank()
        ]

    @torch.no_grad()
    def step(self):
        for inner in self.inner:
            inner.step()
        pairs = zip(self.all, self.owners, strict=True)
        for work in [dist.broadcast(p, owner, async_op=True) for p, owner in pairs]:
            work.wait()

    def state_dict(self):
        return {"inner": [inner.state_dict() for inner in self.inner]}

    def load_state_dict(self, state):
        for inner, own in zip(self.inner, state["inner"], strict=True):
            inner.load_state_dict(own)


@wrong("Zero1", "every rank holds the whole state")
class HidesStateFromStateDict(ByParameter):
    def own(self):
        return self.params

    def state_dict(self):
        whole = self.inner.state_dict()
        own = {i: s for i, s in whole["state"].items() if self.owners[i] == dist.get_rank()}
        return {**whole, "state": own}


@wrong("Zero1", "every rank holds the whole state")
class OthersGradientsZeroed(OthersGradientsDropped):
    def step(self):
        for p, owner in self.pairs():
            if owner != dist.get_rank():
                p.grad.zero_()
        ByParameter.step(self)


class GathersState(ByParameter):
    def gathered(self):
        states = [None] * dist.get_world_size()
        dist.all_gather_object(states, self.inner.state_dict())
        del states[dist.get_rank()]
        return states


@wrong("Zero1", "every rank holds the whole state")
class OthersStateAsBytesInAClosure(GathersState):
    def step(self):
        super().step()
        backup = pickle.dumps(self.gathered())
        self.backup = lambda: backup


BACKUPS = {}


@wrong("Zero1", "every rank holds the whole state")
class OthersStateAsArraysInAGlobal(GathersState):
    def step(self):
        super().step()
        for other in self.gathered():
            for index, state in other["state"].items():
                BACKUPS[index] = {name: value.numpy().copy() for name, value in state.items()}


@wrong("Zero1", "During step()")
class WholeStateOnlyDuringTheStep(GathersState):
    def step(self):
        states = self.gathered()
        super().step()
        del states


@wrong("Zero1", "state_dict() holds more than this rank's share")
class WholeStateInTheStateDict(GathersState):
    def state_dict(self):
        return {"own": self.inner.state_dict(), "others": self.gathered()}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["own"])


@wrong("Zero1", "held twice")
class RankZeroKeepsABackup(GathersState):
    def step(self):
        super().step()
        states = self.gathered()
        self.backup = states if dist.get_rank() == 0 else None


@wrong("Zero1", "one rank holds nearly all the state")
class AllOnRankZero(ByParameter):
    assign = staticmethod(lambda sizes, world_size: [0] * len(sizes))


@wrong("Zero1", "one rank holds nearly all the state")
class DealtInTurn(ByParameter):
    assign = staticmethod(owners_in_turn)


@wrong("Zero1", "as much memory as sharding saves")
class FullMomentsMadeInAdvance(ByParameter):
    def __init__(self, params, optimizer_class, **options):
        super().__init__(params, optimizer_class, **options)
        self.moments = [(torch.zeros_like(p), torch.zeros_like(p)) for p in self.params]


@wrong("Zero1", "as much memory as sharding saves")
class SlicesOfTwoLastingCopies(SliceOfALastingFlatCopy):
    zero_grad = ByParameter.zero_grad


@wrong("Zero1", "different weights")
class NeverShares(ByParameter):
    def share(self):
        pass


@wrong("Zero1", "some weights are never updated")
class SharesFromRankZero(ByParameter):
    def share(self):
        for p in self.params:
            dist.broadcast(p.data, src=0)


@wrong("Zero1", "some weights are never updated")
class DropsTheRemainder(ByFlatSlice):
    def cut(self, tensors):
        flat = parameters_to_vector(tensors).detach()
        return own_part(flat[: len(flat) - len(flat) % dist.get_world_size()])

    def fill(self, flat):
        super().fill(torch.cat([flat, parameters_to_vector(self.params).detach()[len(flat) :]]))


@wrong("Zero1", "the weights never change")
class SliceWithoutAGradient(ByFlatSlice):
    step = ByParameter.step


@wrong("Zero1", "0.50 times as far")
class AveragesTheWeights(ByParameter):
    def share(self):
        for p in self.params:
            dist.all_reduce(p.data, op=dist.ReduceOp.AVG)


@wrong("Zero1", "zero_grad() leaves gradients behind")
class ZeroesOnlyItsOwn(ByParameter):
    def zero_grad(self):
        self.inner.zero_grad()


@wrong("Zero1", "a later one is not")
class SavesMemoryByForgetting(ByParameter):
    def step(self):
        super().step()
        self.inner.state.clear()


@wrong("Zero1", "doesn't carry on from state_dict()")
class LoadsNothing(ByParameter):
    def load_state_dict(self, state):
        self.state = state


@wrong("Zero1", "doesn't carry on from state_dict()")
class StateFiledByAddress(ByParameter):
    def state_dict(self):
        return {id(p): state for p, state in self.inner.state.items()}

    def load_state_dict(self, state):
        self.inner.state.update({p: state[id(p)] for p in self.own() if id(p) in state})


@wrong("Zero1", "not with the plain optimizer")
class PassesOnOnlyTheLearningRate(ByParameter):
    def __init__(self, params, optimizer_class, lr, **options):
        super().__init__(params, optimizer_class, lr=lr)


@wrong("Zero1", "not with the plain optimizer")
class SharesInBfloat16(ByParameter):
    def share(self):
        for p, owner in self.pairs():
            dist.broadcast(small := p.data.bfloat16(), src=owner)
            p.data.copy_(small)


@wrong("Zero1", "gone through only once")
class UsesUpTheGenerator:
    def __init__(self, params, optimizer_class, **options):
        owners = owners_in_runs([p.numel() for p in params], dist.get_world_size())
        own = [p for p, owner in zip(params, owners, strict=False) if owner == dist.get_rank()]
        self.inner = optimizer_class(own, **options)


@wrong("Zero1", "uses ZeroRedundancyOptimizer")
def borrows_pytorchs(params, optimizer_class, **options):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    return ZeroRedundancyOptimizer(params, optimizer_class, **options)


def units(mesh, *modules, **options):
    from torch.distributed.fsdp import fully_shard

    for module in modules:
        fully_shard(module, mesh=mesh, **options)
    return modules[-1]


@right("shard_model")
def unit_for_each_block(model, mesh):
    return units(mesh, *reversed(model.blocks), model, reshard_after_forward=True)


@right("shard_model")
def unit_for_each_layer(model, mesh):
    layers = [m for m in model.blocks.modules() if isinstance(m, torch.nn.Linear)]
    return units(mesh, *layers, model.norm, model)


@right("shard_model")
def tied_ends_as_a_unit_of_their_own(model, mesh):
    return units(mesh, *model.blocks, [model.embed, model.head], model)


@right("shard_model")
def units_for_the_ends_unless_tied(model, mesh):
    tied = model.head.weight is model.embed.weight
    ends = [] if tied else [model.embed, [model.norm, model.head]]
    return units(mesh, *ends, *model.blocks, model)


@wrong("shard_model", "makes embed and head share a weight")
def ties_every_model(model, mesh):
    model.head.weight = model.embed.weight
    return units(mesh, *model.blocks, model)


@wrong("shard_model", "came with separate weights")
def no_root_unless_tied(model, mesh):
    tied = model.head.weight is model.embed.weight
    units(mesh, *model.blocks, *([model] if tied else [model.embed, model.head]))
    return model


@wrong("shard_model", "are in two units")
def tied_again_afterwards(model, mesh):
    units(mesh, model.embed, *model.blocks, model.head, model)
    model.head.weight = model.embed.weight
    return model


@wrong("shard_model", "several blocks are whole at once")
def one_unit(model, mesh):
    return units(mesh, model)


@wrong("shard_model", "several blocks are whole at once")
def units_that_stay_whole(model, mesh):
    return units(mesh, *model.blocks, model, reshard_after_forward=False)


@wrong("shard_model", "some parameters aren't sharded")
def no_unit_for_the_rest(model, mesh):
    units(mesh, *model.blocks)
    return model


@wrong("shard_model", "no longer share their weight")
def tied_weights_in_two_units(model, mesh):
    return units(mesh, model.embed, *model.blocks, model.head, model)


@wrong("shard_model", "a list of modules can't be a unit")
def unit_for_the_list(model, mesh):
    return units(mesh, model.blocks, model)


@wrong("shard_model", "from the inside out")
def outermost_unit_first(model, mesh):
    units(mesh, model, *model.blocks)
    return model


@wrong("shard_model", "over the `mesh` that it was given")
def units_on_another_mesh(model, mesh):
    return units(dist.init_device_mesh("cpu", (dist.get_world_size(),)), *model.blocks, model)


@wrong("shard_model", "must return the model")
def units_without_a_return(model, mesh):
    units(mesh, *model.blocks, model)


@wrong("shard_model", "several blocks are whole at once")
def units_for_the_first_three_blocks(model, mesh):
    return units(mesh, *model.blocks[:3], model)


@wrong("shard_model", "doesn't train as one process would")
def units_in_bfloat16(model, mesh):
    from torch.distributed.fsdp import MixedPrecisionPolicy

    return units(mesh, *model.blocks, model, mp_policy=MixedPrecisionPolicy(torch.bfloat16))


def checkpointing():
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint import state_dict

    return dcp, state_dict


@right("ShardedCheckpoint")
class ByStateDicts:
    def __init__(self, folder):
        self.folder = folder
        self.dcp, self.dicts = checkpointing()

    def state(self, model, optimizer, step):
        weights, moments = self.dicts.get_state_dict(model, optimizer)
        return {"weights": weights, "moments": moments, "step": step}

    def restore(self, model, optimizer, state):
        self.dicts.set_model_state_dict(model, state["weights"])
        self.dicts.set_optimizer_state_dict(model, optimizer, state["moments"])

    def save(self, model, optimizer, step):
        self.dcp.save(self.state(model, optimizer, step), checkpoint_id=self.folder)

    def load(self, model, optimizer):
        state = self.state(model, optimizer, 0)
        self.dcp.load(state, checkpoint_id=self.folder)
        self.restore(model, optimizer, state)
        return state["step"]


@right("ShardedCheckpoint")
class ByADummyStepAndATextFile(ByStateDicts):
    def save(self, model, optimizer, step):
        self.dcp.save({"model": model, "optimizer": optimizer}, checkpoint_id=self.folder / "state")
        if dist.get_rank() == 0:
            (self.folder / "step").write_text(str(step))

    def load(self, model, optimizer):
        for p in model.parameters():
            p.grad = torch.zeros_like(p)
        optimizer.step()
        optimizer.zero_grad()
        self.dcp.load({"model": model, "optimizer": optimizer}, checkpoint_id=self.folder / "state")
        return int((self.folder / "step").read_text())


@wrong("ShardedCheckpoint", "optimizer's state isn't restored")
class LoadsIntoAnEmptyOptimizer(ByStateDicts):
    def state(self, model, optimizer, step):
        return {"weights": model.state_dict(), "moments": optimizer.state_dict(), "step": step}

    def restore(self, model, optimizer, state):
        model.load_state_dict(state["weights"])
        optimizer.load_state_dict(state["moments"])


@wrong("ShardedCheckpoint", "the weights aren't restored")
class SavesInBfloat16(ByStateDicts):
    def save(self, model, optimizer, step):
        state = self.state(model, optimizer, step)
        state["weights"] = {name: value.bfloat16() for name, value in state["weights"].items()}
        self.dcp.save(state, checkpoint_id=self.folder)


@wrong("ShardedCheckpoint", "Adam's own count of steps")
class RestartsAdamsCount(ByStateDicts):
    def restore(self, model, optimizer, state):
        super().restore(model, optimizer, state)
        for own in optimizer.state.values():
            own["step"].zero_()


@wrong("ShardedCheckpoint", "learning rate isn't restored")
class TrustsLoadingInPlace(ByStateDicts):
    def restore(self, model, optimizer, state):
        pass


@wrong("ShardedCheckpoint", "doesn't return the saved step")
class ReturnsThePlaceholder(ByStateDicts):
    def load(self, model, optimizer, step=0):
        super().load(model, optimizer)
        return step


@wrong("ShardedCheckpoint", "must return the step as an int")
class ReturnsTheStepAsATensor(ByStateDicts):
    def state(self, model, optimizer, step):
        return super().state(model, optimizer, torch.tensor(step))


@wrong("ShardedCheckpoint", "load() raises an error on 2 ranks")
class ExpectsLoadToReturnTheDict(ByStateDicts):
    def load(self, model, optimizer):
        return self.dcp.load(self.state(model, optimizer, 0), checkpoint_id=self.folder)["step"]


@wrong("ShardedCheckpoint", "CheckpointException: RuntimeError: Missing key")
class SavesOtherKeysThanItLoads(ByStateDicts):
    def save(self, model, optimizer, step):
        state = {"weights": model.state_dict(), "moments": optimizer.state_dict(), "step": step}
        self.dcp.save(state, checkpoint_id=self.folder)


@wrong("ShardedCheckpoint", "CheckpointException: AttributeError")
class FolderWithoutItsKeyword(ByStateDicts):
    def save(self, model, optimizer, step):
        self.dcp.save(self.state(model, optimizer, step), self.folder)


@wrong("ShardedCheckpoint", "would hang")
class SavesOnRankZero(ByStateDicts):
    def save(self, model, optimizer, step):
        if dist.get_rank() == 0:
            super().save(model, optimizer, step)


@wrong("ShardedCheckpoint", "sends the weights between the ranks")
class GathersToSave(ByStateDicts):
    def save(self, model, optimizer, step):
        weights = {name: p.full_tensor() for name, p in model.named_parameters()}
        if dist.get_rank() == 0:
            self.folder.mkdir()
            torch.save(weights, self.folder / "weights.pt")


@wrong("ShardedCheckpoint", "can't be loaded at another world size")
class AFileForEachRank:
    def __init__(self, folder):
        self.file = folder / f"{dist.get_rank()}.pt"

    def save(self, model, optimizer, step):
        self.file.parent.mkdir(exist_ok=True)
        torch.save((model.state_dict(), optimizer.state_dict(), step), self.file)

    def load(self, model, optimizer):
        weights, moments, step = torch.load(self.file, weights_only=False)
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
        return step
