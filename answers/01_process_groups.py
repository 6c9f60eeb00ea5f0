import os

import torch
import torch.distributed as dist

from ddpgrade.kit.answers import right, wrong


def env(name):
    return int(os.environ[name])


def summed(tensor):
    dist.all_reduce(tensor)
    return tensor


def gathered(tensor):
    parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, tensor)
    return torch.stack(parts)


@right("find_place")
def place_by_divmod():
    return divmod(env("RANK"), env("LOCAL_WORLD_SIZE"))


@right("find_place")
def place_from_torchruns_own_variable():
    return env("GROUP_RANK"), env("LOCAL_RANK")


@wrong("find_place", "must be ints")
def place_as_string():
    return env("GROUP_RANK"), os.environ["LOCAL_RANK"]


@wrong("find_place", "wrong way round")
def place_swapped():
    return env("LOCAL_RANK"), env("GROUP_RANK")


@wrong("find_place", "the local rank is wrong")
def place_with_global_rank():
    return env("GROUP_RANK"), env("RANK")


@wrong("find_place", "the node is wrong")
def place_by_world_size():
    return env("RANK") // env("WORLD_SIZE"), env("LOCAL_RANK")


@wrong("find_place", "doesn't exist yet")
def place_from_the_group():
    return divmod(dist.get_rank(), env("LOCAL_WORLD_SIZE"))


@right("init_group")
def init_with_no_arguments():
    dist.init_process_group()


@right("init_group")
def init_spelled_out():
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    dist.init_process_group(backend, "env://", rank=env("RANK"), world_size=env("WORLD_SIZE"))


@wrong("init_group", "asks for NCCL")
def init_nccl():
    dist.init_process_group("nccl")


@wrong("init_group", "claim the same rank")
def init_with_local_rank():
    dist.init_process_group("gloo", rank=env("LOCAL_RANK"), world_size=env("WORLD_SIZE"))


@wrong("init_group", "wrong size")
def init_for_two():
    dist.init_process_group("gloo", rank=env("RANK"), world_size=2)


@wrong("init_group", "replaces the meeting address")
def init_with_own_port():
    os.environ["MASTER_PORT"] = "1"
    dist.init_process_group("gloo")


@wrong("init_group", "no group when it returns")
def init_and_destroy():
    dist.init_process_group("gloo")
    dist.destroy_process_group()


@wrong("init_group", "wrong size")
def init_each_alone():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)


@wrong("init_group", "only when every rank has called it")
def init_on_rank_zero():
    if env("RANK") == 0:
        dist.init_process_group("gloo")


@right("global_mean")
def mean_by_two_reductions(values):
    return (summed(values.sum()) / summed(torch.tensor(len(values)))).item()


@right("global_mean")
def mean_by_objects(values):
    shards = [None] * dist.get_world_size()
    dist.all_gather_object(shards, values)
    return float(torch.cat(shards).mean())


@wrong("global_mean", "mean of the local means")
def mean_of_means(values):
    return summed(values.mean()).item() / dist.get_world_size()


@wrong("global_mean", "mean of its own values")
def mean_alone(values):
    return values.mean().item()


@wrong("global_mean", "must return a float")
def mean_as_tensor(values):
    return summed(values.sum()) / summed(torch.tensor(len(values)))


@wrong("global_mean", "works in place and returns None")
def mean_from_the_calls_result(values):
    total = dist.all_reduce(values.sum())
    return (total / summed(torch.tensor(len(values)))).item()


@wrong("global_mean", "Which totals could each work out first")
def mean_by_reducing_the_values(values):
    return summed(values).mean().item()


@wrong("global_mean", "the ranks disagree")
def mean_with_local_count(values):
    return summed(values.sum()).item() / (len(values) * dist.get_world_size())


@wrong("global_mean", "only some ranks get the mean")
def mean_on_rank_zero(values):
    totals = torch.tensor([values.sum(), len(values)])
    dist.reduce(totals, dst=0)
    return (totals[0] / totals[1]).item() if dist.get_rank() == 0 else 0.0


@wrong("global_mean", "most of them negative")
def mean_of_magnitudes(values):
    return mean_by_two_reductions(values.abs() if values.mean() < 0 else values)


@wrong("global_mean", "mixes two dtypes")
def mean_gathered_into_float32(values):
    totals = [torch.zeros(2) for _ in range(dist.get_world_size())]
    dist.all_gather(totals, torch.stack([values.sum(), values.new_tensor(len(values))]))
    total, count = sum(totals)
    return (total / count).item()


@right("share_seed")
def seed_by_object(seed, src):
    box = [seed]
    dist.broadcast_object_list(box, src)
    return box[0]


@right("share_seed")
def seed_by_adding_zeros(seed, src):
    return int(summed(torch.tensor(seed if dist.get_rank() == src else 0)))


@wrong("share_seed", "loses its last digits")
def seed_as_float(seed, src):
    return int(gathered(torch.tensor(float(seed)))[src])


@wrong("share_seed", "from the wrong rank")
def seed_from_rank_zero(seed, src):
    return int(gathered(torch.tensor(seed))[0])


@wrong("share_seed", "whose seed is 0")
def seed_unless_zero(seed, src):
    return seed_by_adding_zeros(seed, src) or seed


@wrong("share_seed", "whose seed is 9223372036854775807")
def seed_of_62_bits(seed, src):
    return seed_by_adding_zeros(seed % 2**62, src)


@wrong("share_seed", "keeps its own seed")
def seed_not_read_back(seed, src):
    dist.broadcast(torch.tensor(seed), src)
    return seed


@wrong("share_seed", "different roots")
def seed_from_everyone(seed, src):
    box = torch.tensor(seed)
    dist.broadcast(box, dist.get_rank())
    return int(box)


@wrong("share_seed", "works in place and returns None")
def seed_from_the_calls_result(seed, src):
    return dist.broadcast(torch.tensor(seed), src).item()


@wrong("share_seed", "every rank must call the collective")
def seed_awaited_by_receivers_alone(seed, src):
    box = torch.tensor(seed)
    if dist.get_rank() != src:
        dist.broadcast(box, src)
    return int(box)


@wrong("share_seed", "every rank must call the collective")
def seed_sent_by_source_alone(seed, src):
    if dist.get_rank() == src:
        dist.broadcast(torch.tensor(seed), src)
    return seed


@wrong("share_seed", "different dtypes")
def seed_into_floats(seed, src):
    box = torch.tensor([seed]) if dist.get_rank() == src else torch.zeros(1)
    dist.broadcast(box, src)
    return int(box)


@right("best_rank")
def best_by_objects(score):
    scores = [None] * dist.get_world_size()
    dist.all_gather_object(scores, score)
    return scores.index(max(scores))


@right("best_rank")
def best_by_two_reductions(score):
    best = torch.tensor(score)
    dist.all_reduce(best, dist.ReduceOp.MAX)
    claim = torch.tensor(dist.get_rank() if best == score else dist.get_world_size())
    dist.all_reduce(claim, dist.ReduceOp.MIN)
    return claim.item()


def claimed(score, dtype):
    best = torch.tensor(score, dtype=dtype)
    dist.all_reduce(best, dist.ReduceOp.MAX)
    claim = torch.tensor(dist.get_rank() if best.item() == score else dist.get_world_size())
    dist.all_reduce(claim, dist.ReduceOp.MIN)
    return claim.item()


@right("best_rank")
def best_claimed_in_float64(score):
    return claimed(score, torch.float64)


@wrong("best_rank", "misled by rounding")
def best_claimed_in_float32(score):
    return claimed(score, torch.float32)


@wrong("best_rank", "one tensor repeated in the list")
def best_of_one_repeated_tensor(score):
    own = torch.tensor([score])
    scores = [torch.empty_like(own)] * dist.get_world_size()
    dist.all_gather(scores, own)
    return torch.cat(scores).argmax().item()


@wrong("best_rank", "goes wrong on negative scores")
def best_above_zero(score):
    best, highest = 0, 0.0
    for rank, other in enumerate(gathered(torch.tensor(score)).tolist()):
        if other > highest:
            best, highest = rank, other
    return best


@wrong("best_rank", "goes wrong on negative scores")
def best_by_magnitude(score):
    return gathered(torch.tensor(score)).abs().argmax().item()


@wrong("best_rank", "a rank that isn't the best")
def best_to_two_decimals(score):
    return gathered(torch.tensor(round(score * 100))).argmax().item()


@wrong("best_rank", "names a rank, not a score")
def best_score(score):
    return gathered(torch.tensor(score)).max().item()


@wrong("best_rank", "lowest score")
def worst_rank(score):
    return gathered(torch.tensor(score)).argmin().item()


@wrong("best_rank", "a tie goes to the wrong rank")
def best_last(score):
    return max((s, r) for r, s in enumerate(gathered(torch.tensor(score)).tolist()))[1]


@wrong("best_rank", "the ranks disagree")
def best_known_to_the_winner(score):
    return dist.get_rank() if gathered(torch.tensor(score)).max() == score else 0


def moments(rows):
    ones = torch.ones_like(rows)
    return summed(torch.stack([ones, rows, rows * rows]).sum(1))


@right("standardize")
def standardize_by_stacking(rows):
    count, total, squares = moments(rows.double())
    return (rows - total / count) / (squares / count - (total / count) ** 2 + 1e-8).sqrt()


@right("standardize")
def standardize_by_pooling_variances(rows):
    own = [torch.full_like(rows[0], len(rows)), rows.mean(0), rows.var(0, correction=0)]
    counts, means, variances = gathered(torch.stack(own)).unbind(1)
    weights = counts / counts.sum(0)
    mean = (weights * means).sum(0)
    return (rows - mean) / (weights * (variances + (means - mean) ** 2)).sum(0).sqrt()


@wrong("standardize", "uses its own mean")
def standardize_alone(rows):
    return (rows - rows.mean(0)) / rows.std(0, correction=0)


@wrong("standardize", "made 3: all_reduce, all_reduce, all_reduce.")
def standardize_in_three(rows):
    count = summed(torch.tensor(len(rows)))
    centred = rows - summed(rows.sum(0)) / count
    return centred / (summed(centred.square().sum(0)) / count).sqrt()


@wrong("standardize", "An _object call is two collectives")
def standardize_by_objects(rows):
    shards = [None] * dist.get_world_size()
    dist.all_gather_object(shards, rows)
    return (rows - torch.cat(shards).mean(0)) / torch.cat(shards).std(0, correction=0)


@wrong("standardize", "size depends on the rank's share")
def standardize_by_gathering_rows(rows):
    table = gathered(rows).flatten(0, 1)
    return (rows - table.mean(0)) / table.std(0, correction=0)


@wrong("standardize", "divided by n - 1")
def standardize_unbiased(rows):
    count, total, squares = moments(rows)
    return (rows - total / count) / ((squares - total**2 / count) / (count - 1)).sqrt()


@wrong("standardize", "one float64 column")
def standardize_with_a_floor(rows):
    count, total, squares = moments(rows)
    return (rows - total / count) / (squares / count - (total / count) ** 2).sqrt().clamp(min=0.3)


@wrong("standardize", "must return its own rows")
def standardize_squeezed(rows):
    return standardize_by_stacking(rows).squeeze()


@wrong("standardize", "not the right ones")
def standardize_backwards(rows):
    return standardize_by_stacking(rows).flip(0)


@wrong("standardize", "NaN or infinity")
def standardize_with_the_variance_negated(rows):
    count, total, squares = moments(rows)
    return (rows - total / count) / ((total / count) ** 2 - squares / count).sqrt()


@wrong("standardize", "deviation isn't 1")
def standardize_by_variance(rows):
    count, total, squares = moments(rows)
    return (rows - total / count) / (squares / count - (total / count) ** 2)


@wrong("standardize", "aren't centred")
def standardize_by_averaging_statistics(rows):
    mean, deviation = summed(torch.stack([rows.mean(0), rows.std(0)])) / dist.get_world_size()
    return (rows - mean) / deviation
