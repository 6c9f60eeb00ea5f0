import io
import os
import random
import shutil
import tempfile
import time
from itertools import islice

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.modules.utils import consume_prefix_in_state_dict_if_present
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, Subset

from ddpgrade.kit.answers import right, wrong


def plain(model):
    return model.module if isinstance(model, DDP) else model


@right("load_weights")
def load_by_trying(model, state):
    try:
        plain(model).load_state_dict(state)
    except RuntimeError:
        torch.nn.ModuleDict({"module": plain(model)}).load_state_dict(state)


@right("load_weights")
def load_with_torchs_helper(model, state):
    state = dict(state)
    if set(state) != set(plain(model).state_dict()):
        consume_prefix_in_state_dict_if_present(state, "module.")
    return plain(model).load_state_dict(state)


@wrong("load_weights", "can't load a wrapper's state into a plain model")
def load_as_it_is(model, state):
    plain(model).load_state_dict(state)


@wrong("load_weights", "can't load a plain model's state into a wrapper")
def load_without_unwrapping(model, state):
    model.load_state_dict({key.removeprefix("module."): value for key, value in state.items()})


@wrong("load_weights", "doesn't get the values")
def load_leniently(model, state):
    model.load_state_dict(state, strict=False)


@wrong("load_weights", "'submodule.weight'")
def load_replacing_everywhere(model, state):
    plain(model).load_state_dict({k.replace("module.", ""): v for k, v in state.items()})


@wrong("load_weights", "part of a layer's name")
def load_judging_by_the_keys_alone(model, state):
    if all(key.startswith("module.") for key in state):
        state = {key.removeprefix("module."): value for key, value in state.items()}
    plain(model).load_state_dict(state)


@wrong("load_weights", "accepts a state that doesn't fit")
def load_both_ways_leniently(model, state):
    for candidate in (state, {key.removeprefix("module."): value for key, value in state.items()}):
        plain(model).load_state_dict(candidate, strict=False)


@wrong("load_weights", "changes the caller's dict")
def load_renaming_in_place(model, state):
    if set(state) != set(plain(model).state_dict()):
        consume_prefix_in_state_dict_if_present(state, "module.")
    plain(model).load_state_dict(state)


@wrong("load_weights", "in place of those for `head`")
def load_by_position(model, state):
    model.load_state_dict(dict(zip(model.state_dict(), state.values(), strict=True)))


@wrong("load_weights", "new parameters, and not new values")
def load_by_assigning(model, state):
    if set(state) != set(plain(model).state_dict()):
        state = {key.removeprefix("module."): value for key, value in state.items()}
    plain(model).load_state_dict(state, assign=True)


@wrong("load_weights", "for a wrapper")
def load_unwrapping_by_attribute(model, state):
    load_with_torchs_helper(getattr(model, "module", model), state)


def without_prefix(model, state):
    if set(state) == set(plain(model).state_dict()):
        return dict(state)
    return {key.removeprefix("module."): value for key, value in state.items()}


@wrong("load_weights", "a model with tied weights")
def load_by_named_tensors(model, state):
    state = without_prefix(model, state)
    own = dict([*plain(model).named_parameters(), *plain(model).named_buffers()])
    if own.keys() != state.keys():
        raise KeyError(own.keys() ^ state.keys())
    for key, tensor in own.items():
        tensor.data.copy_(state[key])


@wrong("load_weights", "float64 weights")
def load_through_float32(model, state):
    plain(model).load_state_dict({k: v.float() for k, v in without_prefix(model, state).items()})


@wrong("load_weights", "the buffer `head.running_var`")
def load_forgiving_missing_buffers(model, state):
    buffers = dict(plain(model).named_buffers())
    plain(model).load_state_dict({**buffers, **without_prefix(model, state)})


@wrong("load_weights", "the same keys and other values")
def load_and_free(model, state):
    load_with_torchs_helper(model, state)
    state.update(dict.fromkeys(state))


def on_rank_0(write):
    def save(state, path):
        if dist.get_rank() == 0:
            write(state, path)
        dist.barrier()

    save.__name__ = write.__name__
    return save


@right("save_atomically")
@on_rank_0
def save_by_name(state, path):
    torch.save(state, f"{path}.part")
    shutil.move(f"{path}.part", str(path))


@right("save_atomically")
def save_through_a_file_object(state, path):
    if dist.get_rank() == 0:
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            torch.save(state, file)
            os.fsync(file.fileno())
        os.replace(file.name, path)
    dist.broadcast(torch.zeros(1), src=0)


@right("save_atomically")
@on_rank_0
def save_bytes_in_a_subfolder(state, path):
    torch.save(state, buffer := io.BytesIO())
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        (path.parent / folder / "new").write_bytes(buffer.getvalue())
        (path.parent / folder / "new").replace(path)


@wrong("save_atomically", "was cut short")
@on_rank_0
def save_in_place(state, path):
    torch.save(state, path)


@wrong("save_atomically", "was cut short")
@on_rank_0
def save_in_place_through_a_file_object(state, path):
    with open(path, "wb") as file:
        torch.save(state, file)


@wrong("save_atomically", "was gone")
@on_rank_0
def save_after_clearing_up(state, path):
    path.unlink(missing_ok=True)
    torch.save(state, f"{path}.tmp")
    os.rename(f"{path}.tmp", path)


@wrong("save_atomically", "for a moment there is no checkpoint")
@on_rank_0
def save_removing_before_the_rename(state, path):
    torch.save(state, f"{path}.tmp")
    path.unlink(missing_ok=True)
    os.rename(f"{path}.tmp", path)


@wrong("save_atomically", "copies the new checkpoint over the old one")
@on_rank_0
def save_and_copy(state, path):
    torch.save(state, f"{path}.tmp")
    shutil.copy(f"{path}.tmp", path)


@wrong("save_atomically", "in another folder")
@on_rank_0
def save_in_the_temporary_folder(state, path):
    name = os.path.join(tempfile.gettempdir(), "new.pt")
    torch.save(state, name)
    shutil.move(name, path)


@wrong("save_atomically", "written and closed")
@on_rank_0
def save_renaming_an_open_file(state, path):
    torch.save(state, buffer := io.BytesIO())
    with open(f"{path}.tmp", "wb", buffering=1 << 20) as file:
        file.write(buffer.getvalue())
        os.replace(file.name, path)


@wrong("save_atomically", "can't save again after a save that was killed")
@on_rank_0
def save_to_a_new_file_only(state, path):
    with open(f"{path}.tmp", "xb") as file:
        torch.save(state, file)
    os.replace(file.name, path)


@wrong("save_atomically", "the first save isn't atomic")
@on_rank_0
def save_with_care_only_over_a_file(state, path):
    if path.exists():
        torch.save(state, f"{path}.tmp")
        os.replace(f"{path}.tmp", path)
    else:
        torch.save(state, path)


@wrong("save_atomically", "doesn't end up at `path`")
@on_rank_0
def save_without_renaming(state, path):
    torch.save(state, f"{path}.tmp")


@wrong("save_atomically", "isn't the only one to write")
def save_on_every_rank(state, path):
    torch.save(state, f"{path}.{dist.get_rank()}")
    os.replace(f"{path}.{dist.get_rank()}", path)
    dist.barrier()


@wrong("save_atomically", "return before the file is in place")
def save_after_the_barrier(state, path):
    dist.barrier()
    if dist.get_rank() == 0:
        torch.save(state, f"{path}.tmp")
        os.replace(f"{path}.tmp", path)


@wrong("save_atomically", "return before the file is in place")
def save_while_the_others_sleep(state, path):
    if dist.get_rank() == 0:
        torch.save(state, f"{path}.tmp")
        os.replace(f"{path}.tmp", path)
    time.sleep(1)


@wrong("save_atomically", "isn't the only one to write")
def save_on_each_node(state, path):
    if os.environ["LOCAL_RANK"] == "0":
        torch.save(state, f"{path}.{dist.get_rank()}")
        os.replace(f"{path}.{dist.get_rank()}", path)
    dist.barrier()


@wrong("save_atomically", "in another folder")
@on_rank_0
def save_by_way_of_the_temporary_folder(state, path):
    name = os.path.join(tempfile.gettempdir(), "new.pt")
    torch.save(state, name)
    os.replace(shutil.copy(name, f"{path}.tmp"), path)


@wrong("save_atomically", "didn't give the state as it was")
def save_in_float32(state, path):
    save_by_name({**state, "sums": [each.float() for each in state["sums"]]}, path)


@wrong("save_atomically", "it would hang")
def save_with_a_barrier_on_rank_0(state, path):
    if dist.get_rank() == 0:
        save_by_name(state, path)


def shard(dataset, epoch):
    sampler = DistributedSampler(dataset)
    sampler.set_epoch(epoch)
    return list(sampler)


@right("rest_of_epoch")
def rest_by_batch_sampler(dataset, batch_size, epoch, done):
    batches = list(islice(BatchSampler(shard(dataset, epoch), batch_size, False), done, None))
    return DataLoader(dataset, batch_sampler=batches, generator=torch.Generator())


@right("rest_of_epoch")
def rest_by_subset(dataset, batch_size, epoch, done):
    rest = Subset(dataset, shard(dataset, epoch)[done * batch_size :])
    return DataLoader(rest, batch_size, generator=torch.Generator().manual_seed(epoch))


def quiet_loader(dataset, batch_size, indices, **options):
    return DataLoader(dataset, batch_size, sampler=indices, generator=torch.Generator(), **options)


@wrong("rest_of_epoch", "starts the epoch again")
def rest_from_the_start(dataset, batch_size, epoch, done):
    return quiet_loader(dataset, batch_size, shard(dataset, epoch))


@wrong("rest_of_epoch", "epoch 0's")
def rest_without_set_epoch(dataset, batch_size, epoch, done):
    return quiet_loader(dataset, batch_size, shard(dataset, 0)[done * batch_size :])


@wrong("rest_of_epoch", "skips `done` samples")
def rest_counting_samples(dataset, batch_size, epoch, done):
    return quiet_loader(dataset, batch_size, shard(dataset, epoch)[done:])


@wrong("rest_of_epoch", "wrong number of samples")
def rest_counting_global_batches(dataset, batch_size, epoch, done):
    skipped = done * batch_size * dist.get_world_size()
    return quiet_loader(dataset, batch_size, shard(dataset, epoch)[skipped:])


@wrong("rest_of_epoch", "drops the short batch")
def rest_with_drop_last(dataset, batch_size, epoch, done):
    rest = shard(dataset, epoch)[done * batch_size :]
    return quiet_loader(dataset, batch_size, rest, drop_last=True)


@wrong("rest_of_epoch", "aren't the batches")
def rest_by_local_rank(dataset, batch_size, epoch, done):
    sampler = DistributedSampler(dataset, rank=int(os.environ["LOCAL_RANK"]))
    sampler.set_epoch(epoch)
    return quiet_loader(dataset, batch_size, list(sampler)[done * batch_size :])


@wrong("rest_of_epoch", "disturbs the global random generator")
def rest_after_seeding(dataset, batch_size, epoch, done):
    torch.manual_seed(epoch)
    return rest_by_subset(dataset, batch_size, epoch, done)


@wrong("rest_of_epoch", "disturbs the global random generator")
def rest_on_the_global_generator(dataset, batch_size, epoch, done):
    return DataLoader(dataset, batch_size, sampler=shard(dataset, epoch)[done * batch_size :])


@wrong("rest_of_epoch", "only to throw them away")
def rest_after_loading_everything(dataset, batch_size, epoch, done):
    batches = list(quiet_loader(dataset, batch_size, shard(dataset, epoch)))
    return quiet_loader(batches[done:], None, None)


@wrong("rest_of_epoch", "must return a DataLoader")
def rest_by_islice(dataset, batch_size, epoch, done):
    return islice(quiet_loader(dataset, batch_size, shard(dataset, epoch)), done, None)


def own_states():
    return torch.get_rng_state(), random.getstate()


def set_states(states):
    torch.set_rng_state(states[0])
    random.setstate(states[1])


def gathered(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


@right("RngStates")
class StatesOnRank0Only:
    def state_dict(self):
        states = [None] * dist.get_world_size() if dist.get_rank() == 0 else None
        dist.gather_object(own_states(), states)
        return states

    def load_state_dict(self, state):
        set_states(state[dist.get_rank()])


@right("RngStates")
class StatesAsTensors:
    def state_dict(self):
        states = [torch.get_rng_state() for _ in range(dist.get_world_size())]
        dist.all_gather(states, torch.get_rng_state())
        return {"torch": states, "python": gathered(random.getstate())}

    def load_state_dict(self, state):
        set_states([state[name][dist.get_rank()] for name in ("torch", "python")])


@wrong("RngStates", "a row or a slice")
class StatesInRows(StatesAsTensors):
    def state_dict(self):
        state = super().state_dict()
        return {**state, "torch": torch.stack(state["torch"])}


@right("RngStates")
class StatesInClonedRows(StatesInRows):
    def load_state_dict(self, state):
        super().load_state_dict({**state, "torch": [row.clone() for row in state["torch"]]})


@wrong("RngStates", "goes on with another rank's random numbers")
class StatesOfOneRank:
    def state_dict(self):
        return own_states()

    def load_state_dict(self, state):
        set_states(state)


@wrong("RngStates", "on 2 nodes")
class StatesByLocalRank(StatesOnRank0Only):
    def load_state_dict(self, state):
        set_states(state[int(os.environ["LOCAL_RANK"])])


@wrong("RngStates", "Python's generator isn't restored")
class StatesOfTorchAlone(StatesOnRank0Only):
    def load_state_dict(self, state):
        torch.set_rng_state(state[dist.get_rank()][0])


@wrong("RngStates", "Python's generator doesn't go on from where it was")
class StatesWithPartOfPythons(StatesOnRank0Only):
    def load_state_dict(self, state):
        torch_state, (version, words, _) = state[dist.get_rank()]
        set_states((torch_state, (version, words, None)))


@wrong("RngStates", "goes back to its seed")
class SeedsForStates:
    def state_dict(self):
        return gathered(torch.initial_seed())

    def load_state_dict(self, state):
        torch.manual_seed(state[dist.get_rank()])


@wrong("RngStates", "torch.load refuses")
class StatesWithNumpy(StatesOnRank0Only):
    def state_dict(self):
        return gathered((*own_states(), np.random.get_state()))


@wrong("RngStates", "saving changes the random numbers")
class StatesByReseeding(SeedsForStates):
    def state_dict(self):
        torch.manual_seed(random.getrandbits(32))
        return super().state_dict()


@wrong("RngStates", "an earlier call")
class StatesFromTheStart(StatesOnRank0Only):
    def state_dict(self):
        if not hasattr(self, "states"):
            self.states = gathered(own_states())
        return self.states


def descend(model, optimizer, criterion, inputs, targets):
    optimizer.zero_grad()
    criterion(model(inputs), targets).backward()
    optimizer.step()


def loop(
    forget="",
    rng=StatesOnRank0Only,
    rest=rest_by_subset,
    save=save_by_name,
    loads=lambda: True,
    due=lambda step, every: step % every == 0,
):
    """A right answer, unless one of its parts is swapped for a wrong one."""

    def train(model, optimizer, scheduler, criterion, dataset, args):
        parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "rng": rng()}
        parts.pop(forget, None)
        first_epoch = done = step = 0
        if args.path.exists():
            saved = torch.load(args.path)
            first_epoch, done, step = saved["position"]
            for name, part in parts.items() if loads() else ():
                part.load_state_dict(saved[name])
        skipped = done
        for epoch in range(first_epoch, args.epochs):
            done = 0 if forget == "batches done" else done
            done = skipped if forget == "to stop skipping" else done
            batches = rest(dataset, args.batch_size, epoch, done)
            done = 0 if forget == "batches skipped" else done
            for batch in batches:
                descend(model, optimizer, criterion, *batch)
                scheduler.step()
                step, done = step + 1, done + 1
                if due(step, args.save_every):
                    state = {name: part.state_dict() for name, part in parts.items()}
                    save({**state, "position": (epoch, done, step)}, args.path)
            done = 0

    return train


def named(name, function):
    function.__name__ = name
    return function


right("train_resumably")(named("resume_by_epoch_and_batch", loop()))


@right("train_resumably")
def resume_by_seeding_each_step(model, optimizer, scheduler, criterion, dataset, args):
    saved = torch.load(args.path) if args.path.exists() else {"step": 0}
    if saved["step"]:
        model.module.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        scheduler.load_state_dict(saved["scheduler"])
    sampler = DistributedSampler(dataset)
    loader, step = DataLoader(dataset, args.batch_size, sampler=sampler), 0
    for epoch in range(args.epochs):
        sampler.set_epoch(epoch)
        for batch in loader:
            step += 1
            if step <= saved["step"]:
                continue
            for seed in (torch.manual_seed, random.seed):
                seed(step * dist.get_world_size() + dist.get_rank())
            descend(model, optimizer, criterion, *batch)
            scheduler.step()
            if step % args.save_every == 0 or step % len(loader) == 0:
                parts = {"model": model.module, "optimizer": optimizer, "scheduler": scheduler}
                state = {name: part.state_dict() for name, part in parts.items()}
                save_through_a_file_object({**state, "step": step}, args.path)


@right("train_resumably")
def resume_saving_before_the_next_step(model, optimizer, scheduler, criterion, dataset, args):
    parts = [model, optimizer, scheduler, StatesAsTensors()]
    if args.path.exists():
        for part, state in zip(parts, torch.load(args.path), strict=True):
            part.load_state_dict(state)
    length = len(rest_by_subset(dataset, args.batch_size, 0, 0))
    for step in range(scheduler.last_epoch, args.epochs * length):
        if step % args.save_every == 0:
            save_by_name([part.state_dict() for part in parts], args.path)
        batch = next(iter(rest_by_subset(dataset, args.batch_size, *divmod(step, length))))
        descend(model, optimizer, criterion, *batch)
        scheduler.step()


def save_late_in_an_epoch(state, path):
    if state["position"][1] > 3:
        save_by_name(state, path)


def save_if_rank_0(state, path):
    if dist.get_rank() == 0:
        save_by_name(state, path)


def due_on_rank_0(step, every):
    return step % every == 0 and dist.get_rank() == 0


for name, diagnosis, train in [
    ("without_weights", "the model's weights aren't restored", loop("model")),
    ("without_optimizer", "the optimizer's state isn't restored", loop("optimizer")),
    ("without_scheduler", "the scheduler's state isn't restored", loop("scheduler")),
    ("without_rng", "the RNG state isn't restored", loop("rng")),
    ("at_the_epochs_start", "the sampler's position isn't restored", loop("batches done")),
    ("counting_batches_anew", "halfway through the save", loop("batches skipped")),
    ("with_one_rng_state", "rank 0's RNG state", loop(rng=StatesOfOneRank)),
    ("without_pythons_rng", "only PyTorch's RNG state", loop(rng=StatesOfTorchAlone)),
    ("with_numpy_arrays", "torch.load refuses", loop(rng=StatesWithNumpy)),
    ("with_a_drawing_loader", "a DataLoader puts", loop(rest=rest_on_the_global_generator)),
    ("without_set_epoch", "the plain loop's batches", loop(rest=rest_without_set_epoch)),
    ("seeding_ranks_alike", "same random numbers", loop(rest=rest_after_seeding)),
    ("on_rank_0_alone", "different weights", loop(loads=lambda: dist.get_rank() == 0)),
    ("saving_in_place", "destroys the last checkpoint", loop(save=save_in_place)),
    ("saving_everywhere", "isn't the only one to write", loop(save=save_on_every_rank)),
    ("saving_on_each_node", "isn't the only one to write", loop(save=save_on_each_node)),
    ("saving_seldom", "as often as", loop(save=save_late_in_an_epoch)),
    ("counting_from_0", "the wrong steps", loop(due=lambda step, every: (step - 1) % every == 0)),
    ("saving_on_a_remainder", "the wrong steps", loop(due=lambda step, every: step % every)),
    ("skipping_in_every_epoch", "in a later epoch too", loop("to stop skipping")),
    ("building_on_rank_0", "that the other ranks skip", loop(due=due_on_rank_0)),
    ("waiting_on_rank_0", "that the other ranks skip", loop(save=save_if_rank_0)),
    ("never_saving", "no checkpoint to resume from", loop(save=lambda state, path: None)),
]:
    wrong("train_resumably", diagnosis)(named(f"resume_{name}", train))


@wrong("train_resumably", "the ranks don't keep in step")
def resume_where_only_rank_0_looks(model, optimizer, scheduler, criterion, dataset, args):
    if dist.get_rank() != 0:
        args.path = args.path.with_name("elsewhere.pt")
    loop()(model, optimizer, scheduler, criterion, dataset, args)


@wrong("train_resumably", "doesn't train as the plain loop does")
def resume_with_its_own_criterion(model, optimizer, scheduler, criterion, dataset, args):
    loop()(model, optimizer, scheduler, torch.nn.CrossEntropyLoss(), dataset, args)


@wrong("train_resumably", "it would hang")
def resume_gathering_on_rank_0(model, optimizer, scheduler, criterion, dataset, args):
    if dist.get_rank() == 0:
        torch.save(StatesAsTensors().state_dict(), args.path)
