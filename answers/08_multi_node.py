import os
import re
import time
from collections import defaultdict
from time import sleep

import torch
import torch.distributed as dist
from filelock import FileLock
from torch.distributed import init_process_group
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from ddpgrade.kit.answers import right, wrong


def block_in(order, agents, host):
    owners = [name for name in order for _ in range(agents[name])]
    return [rank for rank, owner in enumerate(owners) if owner == host]


@right("rank_block")
def block_from_a_list_of_owners(agents, host):
    return block_in(sorted(agents), agents, host)


@right("rank_block")
def block_by_emptying_the_dict(agents, host):
    first = 0
    while min(agents) != host:
        first += agents.pop(min(agents))
    return [first + local for local in range(agents[host])]


@wrong("rank_block", "order of arrival")
def block_by_arrival(agents, host):
    return block_in(agents, agents, host)


@wrong("rank_block", "differ in size")
def block_of_equal_nodes(agents, host):
    first = sorted(agents).index(host) * agents[host]
    return list(range(first, first + agents[host]))


@wrong("rank_block", "local ranks")
def block_from_zero(agents, host):
    return list(range(agents[host]))


@wrong("rank_block", "as text")
def block_in_natural_order(agents, host):
    order = sorted(agents, key=lambda name: (int(re.sub(r"\D", "", name) or 0), name))
    return block_in(order, agents, host)


@wrong("rank_block", "aren't this host's ranks")
def block_from_one(agents, host):
    return [rank + 1 for rank in block_in(sorted(agents), agents, host)]


def leads_node():
    return os.environ["LOCAL_RANK"] == "0"


@right("fetch_once")
def fetch_with_the_leader_going_first(path, download):
    if not leads_node():
        dist.barrier()
    if not os.path.exists(path):
        download(str(path))
    if leads_node():
        dist.barrier()


@right("fetch_once")
def fetch_under_a_lock(path, download):
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            download(path)


@right("fetch_once")
def fetch_by_rename_and_polling(path, download):
    if leads_node() and not path.exists():
        download(path.with_suffix(".part"))
        path.with_suffix(".part").replace(path)
    while not path.exists():
        time.sleep(1)


@right("fetch_once")
def fetch_by_remainder(path, download):
    """Any n ranks in a row hold one multiple of n, though it may not be local rank 0."""
    if dist.get_rank() % int(os.environ["LOCAL_WORLD_SIZE"]) == 0 and not path.exists():
        download(path)
    dist.barrier()


@wrong("fetch_once", "more than once")
def fetch_on_whoever_finds_no_file(path, download):
    if not path.exists():
        download(path)
    dist.barrier()


@wrong("fetch_once", "Node 0 had ranks 0-2; node 1 had rank 3")
def fetch_on_every_second_rank(path, download):
    if dist.get_rank() % 2 == 0 and not path.exists():
        download(path)
    dist.barrier()


@wrong("fetch_once", "left without the file")
def fetch_on_rank_0(path, download):
    if dist.get_rank() == 0 and not path.exists():
        download(path)
    dist.barrier()


@wrong("fetch_once", "before its node's file is complete")
def fetch_and_poll(path, download):
    if leads_node() and not path.exists():
        download(path)
    while not path.exists():
        time.sleep(0.1)


@wrong("fetch_once", "before its node's file is complete")
def fetch_and_sleep(path, download):
    if leads_node() and not path.exists():
        download(path)
    time.sleep(2)


@wrong("fetch_once", "before its node's file is complete")
def fetch_and_sleep_by_name(path, download):
    if leads_node() and not path.exists():
        download(path)
    sleep(2)


@wrong("fetch_once", "a collective that others skip")
def fetch_with_the_barrier_inside(path, download):
    if not path.exists():
        if leads_node():
            download(path)
        dist.barrier()


@wrong("fetch_once", "spoils a file that was already there")
def fetch_after_emptying_the_file(path, download):
    if leads_node():
        if path.exists():
            path.write_bytes(b"")
        else:
            download(path)
    dist.barrier()


@wrong("fetch_once", "downloads a file that is already there")
def fetch_regardless(path, download):
    if leads_node():
        download(path)
    dist.barrier()


@wrong("fetch_once", "more than once")
def fetch_on_every_rank(path, download):
    download(path)
    dist.barrier()


@wrong("fetch_once", "nobody downloads")
def fetch_comparing_a_string(path, download):
    if os.environ["LOCAL_RANK"] == 0 and not path.exists():
        download(path)
    dist.barrier()


TORCHRUN = ("RANK", "LOCAL_RANK", "WORLD_SIZE")
SLURM = ("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NTASKS")


def first_set(env, *choices):
    for sign, names in choices:
        if sign in env:
            return tuple(int(env[name]) for name in names)
    return 0, 0, 1


@right("find_identity")
def identity_from_a_table(env):
    step = (*SLURM[:2], "SLURM_STEP_NUM_TASKS")
    return first_set(env, ("WORLD_SIZE", TORCHRUN), ("SLURM_STEP_NUM_TASKS", step))


@right("find_identity")
def identity_by_defaults(env):
    for ours, theirs, alone in zip(TORCHRUN, SLURM, "001", strict=True):
        env.setdefault(ours, env[theirs] if env.get("SLURM_STEP_ID") else alone)
    return first_set(env, ("RANK", TORCHRUN))


@wrong("find_identity", "the agent's numbers")
def identity_with_slurm_first(env):
    return first_set(env, ("SLURM_STEP_ID", SLURM), ("RANK", TORCHRUN))


@wrong("find_identity", "never started")
def identity_in_any_job(env):
    return first_set(env, ("RANK", TORCHRUN), ("SLURM_PROCID", SLURM))


@wrong("find_identity", "for a process that is alone")
def identity_without_slurm(env):
    return first_set(env, ("RANK", TORCHRUN))


@wrong("find_identity", "misreads srun's")
def identity_by_node(env):
    by_node = ("SLURM_PROCID", "SLURM_NODEID", "SLURM_NTASKS")
    return first_set(env, ("RANK", TORCHRUN), ("SLURM_STEP_ID", by_node))


@wrong("find_identity", "for a process that is alone")
def identity_taking_rank_0_for_unset(env):
    identity = identity_from_a_table(env)
    return identity if identity[0] else (0, 0, 1)


@wrong("find_identity", "the agent's numbers")
def identity_from_the_first_number_above_0(env):
    step = env if "SLURM_STEP_ID" in env else {}
    return tuple(
        int(env.get(ours, 0)) or int(step.get(theirs, alone))
        for ours, theirs, alone in zip(TORCHRUN, SLURM, "001", strict=True)
    )


@wrong("find_identity", "isn't always there")
def identity_with_no_default(env):
    return tuple(int(env[name]) for name in (TORCHRUN if "RANK" in env else SLURM))


@wrong("find_identity", "three ints")
def identity_in_strings(env):
    return tuple(env.get(name, "0") for name in TORCHRUN)


@wrong("find_identity", "doesn't look at `env`")
def identity_of_this_process(env):
    return identity_from_a_table(os.environ)


def gathered(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def repeated(value):
    values = gathered(value)
    return [rank for rank, own in enumerate(values) if own in values[:rank] + values[rank + 1 :]]


def physical(visible, index):
    return visible.split(",")[index] if visible else str(index)


@right("shared_gpus")
def gpus_named_by_strings(host, visible, index):
    return repeated(f"{host}/{physical(visible, index)}")


@right("shared_gpus")
def gpus_resolved_after_gathering(host, visible, index):
    users = defaultdict(list)
    for rank, (name, *choice) in enumerate(gathered((host, visible, index))):
        users[name, physical(*choice)].append(rank)
    return sorted(rank for ranks in users.values() if len(ranks) > 1 for rank in ranks)


@wrong("shared_gpus", "different hosts")
def gpus_without_hosts(host, visible, index):
    return repeated(physical(visible, index))


@wrong("shared_gpus", "compares indices")
def gpus_by_index(host, visible, index):
    return repeated((host, index))


@wrong("shared_gpus", "under two indices")
def gpus_by_arguments(host, visible, index):
    return repeated((host, visible, index))


@wrong("shared_gpus", "one that doesn't")
def gpus_mixing_ints_and_strings(host, visible, index):
    return repeated((host, visible.split(",")[index] if visible else index))


@wrong("shared_gpus", "two digits")
def gpus_by_character(host, visible, index):
    return repeated((host, int(visible[2 * index]) if visible else index))


@wrong("shared_gpus", "leaves out one")
def gpus_of_latecomers(host, visible, index):
    values = gathered((host, physical(visible, index)))
    return [rank for rank, own in enumerate(values) if own in values[:rank]]


@wrong("shared_gpus", "different lists")
def gpus_shared_with_me(host, visible, index):
    own = (host, physical(visible, index))
    ranks = [rank for rank, other in enumerate(gathered(own)) if other == own]
    return ranks if len(ranks) > 1 else []


@wrong("shared_gpus", "ascending order")
def gpus_listed_gpu_by_gpu(host, visible, index):
    users = defaultdict(list)
    for rank, gpu in enumerate(gathered((host, physical(visible, index)))):
        users[gpu].append(rank)
    return [rank for ranks in users.values() if len(ranks) > 1 for rank in ranks]


@wrong("shared_gpus", "name and a GPU's number together")
def gpus_named_with_no_separator(host, visible, index):
    return repeated(host + physical(visible, index))


@wrong("shared_gpus", "under two indices")
def gpus_counted_from_the_first_visible(host, visible, index):
    return repeated((host, int(physical(visible, 0)) + index))


@wrong("shared_gpus", "trips over a None")
def gpus_always_listed(host, visible, index):
    return repeated((host, visible.split(",")[index]))


def ported(model, path, download, save, left=None, init_method=None):
    """The repaired script, but for the one fault that is `left`."""
    init_process_group("gloo", init_method)  # imported by name, as in PyTorch's tutorials
    rank, world_size = dist.get_rank(), dist.get_world_size()
    local_rank, local_size = int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
    (fetch_on_rank_0 if left == "download" else fetch_under_a_lock)(path, download)
    data = TensorDataset(*torch.load(path))
    sampler = DistributedSampler(data, *((local_size, local_rank) if left == "sampler" else ()))
    batch_size = 48 // (local_size if left in ("batch", "sampler") else world_size)
    wrapped = DDP(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    for epoch in range(3):
        sampler.set_epoch(0 if left == "epoch" else epoch)
        for inputs, targets in DataLoader(data, batch_size, sampler=sampler):
            optimizer.zero_grad()
            cross_entropy(wrapped(inputs), targets).backward()
            optimizer.step()
    if (local_rank if left == "save" else rank) == int(left == "saver"):
        save((wrapped if left == "prefix" else model).state_dict())
    if left != "group":
        dist.destroy_process_group()


@right("cluster_main")
def main_repaired(model, path, download, save):
    ported(model, path, download, save)


@right("cluster_main")
def main_with_its_own_batches(model, path, download, save):
    os.environ.setdefault("MASTER_ADDR", "localhost")
    fetch_by_rename_and_polling(path, download)
    dist.init_process_group()
    inputs, targets = torch.load(path)
    wrapped, last = DDP(model), dist.get_rank() == dist.get_world_size() - 1
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    for epoch in range(3):
        order = torch.randperm(len(inputs), generator=torch.Generator().manual_seed(epoch))
        for batch in order.split(48):
            own = batch.chunk(dist.get_world_size())[dist.get_rank()]
            cross_entropy(wrapped(inputs[own]), targets[own]).backward()
            optimizer.step()
            optimizer.zero_grad()
    dist.destroy_process_group()
    if last:
        with torch.no_grad():
            print(cross_entropy(model(inputs), targets))
        save(model.state_dict())


@wrong("cluster_main", "overwrites the launcher's MASTER_ADDR")
def main_meeting_at_loopback(*args):
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    ported(*args)


@wrong("cluster_main", "overwrites the launcher's MASTER_ADDR")
def main_meeting_at_localhost(*args):
    os.environ["MASTER_ADDR"] = "localhost"
    ported(*args)


@wrong("cluster_main", "overwrites the launcher's MASTER_ADDR")
def main_meeting_at_a_fixed_url(*args):
    place = "{MASTER_PORT}?rank={RANK}&world_size={WORLD_SIZE}".format_map(os.environ)
    ported(*args, init_method=f"tcp://127.0.0.1:{place}")


@wrong("cluster_main", "a tensor of float64")
def main_saving_in_another_dtype(model, path, download, save):
    ported(model, path, download, lambda state: save({k: v.double() for k, v in state.items()}))


@wrong("cluster_main", "before its node has all of it")
def main_downloading_on_rank_0(*args):
    ported(*args, left="download")


@wrong("cluster_main", "repeat each other's work")
def main_sharding_by_node(*args):
    ported(*args, left="sampler")


@wrong("cluster_main", "the global batch isn't 48")
def main_with_a_batch_for_each_node(*args):
    ported(*args, left="batch")


@wrong("cluster_main", "saves more than once")
def main_saving_on_each_node(*args):
    ported(*args, left="save")


@wrong("cluster_main", "in a job of one rank, it never saves")
def main_saving_on_rank_1(*args):
    ported(*args, left="saver")


@wrong("cluster_main", "plain model's state dict")
def main_saving_the_wrapper(*args):
    ported(*args, left="prefix")


@wrong("cluster_main", "raises an error")
def main_taking_save_for_a_path(model, path, download, save):
    ported(model, path, download, lambda state: torch.save(state, save))


@wrong("cluster_main", "aren't those of one process")
def main_without_set_epoch(*args):
    ported(*args, left="epoch")


@wrong("cluster_main", "doesn't leave the group")
def main_that_stays(*args):
    ported(*args, left="group")
