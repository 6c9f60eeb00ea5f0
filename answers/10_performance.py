import itertools
import random
import statistics
import threading
import time
from datetime import timedelta

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

from ddpgrade.kit.answers import right, wrong


def times_of(step, count, clock, line_up=dist.barrier):
    times = []
    for _ in range(count):
        line_up()
        start = clock()
        step()
        times.append(clock() - start)
    return times


def warm_times(step, warmup, repeats, clock):
    return times_of(step, warmup + repeats, clock)[warmup:]


def reduced(values, op=dist.ReduceOp.MAX):
    values = torch.tensor(values)
    dist.all_reduce(values, op)
    return values


@right("time_step")
def timing_that_drops_the_first_times(step, warmup, repeats, clock):
    by_rank = [None] * dist.get_world_size()
    dist.all_gather_object(by_rank, warm_times(step, warmup, repeats, clock))
    return np.median(np.max(by_rank, axis=0))


@right("time_step")
def timing_lined_up_by_its_own_reductions(step, warmup, repeats, clock):
    for _ in range(warmup):
        step()
    dist.barrier()
    times = [reduced(times_of(step, 1, clock, lambda: None)).item() for _ in range(repeats)]
    return statistics.median(times)


@right("time_step")
def timing_in_a_group_of_its_own(step, warmup, repeats, clock):
    group = dist.new_group()
    times = torch.tensor(warm_times(step, warmup, repeats, clock))
    dist.reduce(times, 0, dist.ReduceOp.MAX, group)
    dist.broadcast(times, 0, group)
    return times.median().item()


@right("time_step")
def timing_lined_up_through_rank_0(step, warmup, repeats, clock):
    def line_up():
        dist.reduce(token := torch.zeros(1), 0)
        dist.broadcast(token, 0, async_op=True).wait(timedelta(minutes=1))

    return reduced(times_of(step, warmup + repeats, clock, line_up)[warmup:]).median().item()


@wrong("time_step", "wrong number of times")
def timing_without_warmup(step, warmup, repeats, clock):
    return reduced(times_of(step, repeats, clock)).median().item()


@wrong("time_step", "warm-up counts")
def timing_of_the_warmup_too(step, warmup, repeats, clock):
    return statistics.median(reduced(times_of(step, warmup + repeats, clock)).tolist())


@wrong("time_step", "never reads `clock`")
def timing_by_its_own_clock(step, warmup, repeats, clock):
    return reduced(warm_times(step, warmup, repeats, time.perf_counter)).median().item()


@wrong("time_step", "don't start together")
def timing_with_one_barrier(step, warmup, repeats, clock):
    dist.barrier()
    return reduced(times_of(step, warmup + repeats, clock, lambda: None)[warmup:]).median().item()


@wrong("time_step", "running during a collective after the step")
def timing_up_to_a_second_barrier(step, warmup, repeats, clock):
    return statistics.median(warm_times(lambda: (step(), dist.barrier()), warmup, repeats, clock))


@wrong("time_step", "don't start together")
def timing_with_barriers_waited_for_at_the_end(step, warmup, repeats, clock):
    handles = []
    times = times_of(
        step, warmup + repeats, clock, lambda: handles.append(dist.barrier(async_op=True))
    )
    for handle in handles:
        handle.wait()
    return reduced(times[warmup:]).median().item()


@wrong("time_step", "running during a collective before the step")
def timing_from_before_the_barrier(step, warmup, repeats, clock):
    return statistics.median(warm_times(lambda: (dist.barrier(), step()), warmup, repeats, clock))


@wrong("time_step", "not the median of the steps' times")
def timing_with_readings_in_float32(step, warmup, repeats, clock):
    times = warm_times(step, warmup, repeats, lambda: torch.tensor(clock()))
    return reduced(times).median().item()


@wrong("time_step", "one by one")
def timing_of_the_whole_loop(step, warmup, repeats, clock):
    for _ in range(warmup):
        step()
    (total,) = times_of(lambda: [step() for _ in range(repeats)], 1, clock)
    return reduced(total / repeats).item()


@wrong("time_step", "different times")
def timing_of_one_rank(step, warmup, repeats, clock):
    return statistics.median(warm_times(step, warmup, repeats, clock))


@wrong("time_step", "returns the mean")
def timing_by_the_mean(step, warmup, repeats, clock):
    return reduced(warm_times(step, warmup, repeats, clock)).mean().item()


@wrong("time_step", "median first")
def timing_by_the_largest_median(step, warmup, repeats, clock):
    return reduced(statistics.median(warm_times(step, warmup, repeats, clock))).item()


@wrong("time_step", "adds up the ranks' times")
def timing_with_the_default_reduction(step, warmup, repeats, clock):
    return reduced(warm_times(step, warmup, repeats, clock), dist.ReduceOp.SUM).median().item()


@wrong("time_step", "gradients turned off")
def timing_as_if_for_inference(step, warmup, repeats, clock):
    with torch.no_grad():
        return reduced(warm_times(step, warmup, repeats, clock)).median().item()


def throughputs(runs):
    return {size: size * batch / seconds for size, (batch, seconds) in runs.items()}


@right("scaling_efficiency")
def efficiency_by_speedup(runs):
    rates, base = throughputs(runs), min(runs)
    return {size: (rate / rates[base]) / (size / base) for size, rate in rates.items()}


@right("scaling_efficiency")
def efficiency_by_cost_of_a_sample(runs):
    sizes = sorted(runs)
    costs = np.array([runs[size][1] / runs[size][0] for size in sizes])
    return dict(zip(sizes, costs[0] / costs, strict=True))


@wrong("scaling_efficiency", "speed-up")
def efficiency_that_is_speedup(runs):
    rates = throughputs(runs)
    return {size: rate / rates[min(runs)] for size, rate in rates.items()}


@wrong("scaling_efficiency", "overlooks the batch")
def efficiency_for_weak_scaling_only(runs):
    return {size: runs[min(runs)][1] / seconds for size, (_, seconds) in runs.items()}


@wrong("scaling_efficiency", "takes all scaling for strong")
def efficiency_for_strong_scaling_only(runs):
    base = min(runs)
    return {size: base * runs[base][1] / (size * seconds) for size, (_, seconds) in runs.items()}


@wrong("scaling_efficiency", "counts on a run with one rank")
def efficiency_against_one_rank(runs):
    rates = throughputs(runs)
    return {size: rate / size / rates[1] for size, rate in rates.items()}


@wrong("scaling_efficiency", "first run, not the smallest")
def efficiency_against_the_first(runs):
    rates, first = throughputs(runs), next(iter(runs))
    return {size: rate / size / (rates[first] / first) for size, rate in rates.items()}


@wrong("scaling_efficiency", "not the efficiencies")
def efficiency_against_the_best(runs):
    rates = {size: batch / seconds for size, (batch, seconds) in runs.items()}
    return {size: rate / max(rates.values()) for size, rate in rates.items()}


def line(sizes, seconds):
    return np.polyfit(sizes, seconds, 1, w=1 / np.array(seconds))


def link(slope, intercept, world_size):
    rounds = 2 * (world_size - 1)
    return intercept / rounds, rounds / world_size / slope


@right("fit_link")
def fit_through_both_ends(sizes, seconds, world_size):
    return link((seconds[-1] - seconds[0]) / (sizes[-1] - sizes[0]), seconds[0], world_size)


@right("fit_link")
def fit_with_torch(sizes, seconds, world_size):
    sizes, seconds = (torch.tensor(values, dtype=torch.float64) for values in (sizes, seconds))
    columns = torch.stack([sizes / seconds, 1 / seconds], dim=1)
    solution = torch.linalg.lstsq(columns, torch.ones_like(seconds)[:, None]).solution
    return list(link(*solution.flatten().tolist(), world_size))


@wrong("fit_link", "noise ruins the latency")
def fit_without_weights(sizes, seconds, world_size):
    return link(*np.polyfit(sizes, seconds, 1), world_size)


@wrong("fit_link", "a whole all-reduce's")
def fit_without_the_ring(sizes, seconds, world_size):
    slope, intercept = line(sizes, seconds)
    return intercept, 1 / slope


@wrong("fit_link", "counts the tensor's bytes")
def fit_of_the_tensors_rate(sizes, seconds, world_size):
    slope, intercept = line(sizes, seconds)
    return link(slope, intercept, world_size)[0], 1 / slope


@wrong("fit_link", "slope is taken for its intercept")
def fit_unpacked_backwards(sizes, seconds, world_size):
    return link(*line(sizes, seconds)[::-1], world_size)


@wrong("fit_link", "seconds a byte")
def fit_with_the_slope_as_bandwidth(sizes, seconds, world_size):
    latency, bandwidth = link(*line(sizes, seconds), world_size)
    return latency, 1 / bandwidth


@wrong("fit_link", "each message for the whole tensor")
def fit_without_chunks(sizes, seconds, world_size):
    latency, bandwidth = link(*line(sizes, seconds), world_size)
    return latency, bandwidth * world_size


def transfers(buckets, world_size, latency, bandwidth):
    return [2 * (world_size - 1) * (latency + size / world_size / bandwidth) for size in buckets]


def ready_times(buckets, backward):
    return [backward * done / sum(buckets) for done in itertools.accumulate(buckets)]


def link_is_done(ready, costs):
    return max(moment + sum(costs[i:]) for i, moment in enumerate(ready))


@right("predict_step")
def prediction_by_longest_path(buckets, backward, rest, *ring):
    return rest + link_is_done(ready_times(buckets, backward), transfers(buckets, *ring))


@right("predict_step")
def prediction_by_backlog(buckets, backward, rest, *ring):
    backlog = np.float64(0)
    for size, cost in zip(buckets, transfers(buckets, *ring), strict=True):
        backlog = max(backlog - backward * size / sum(buckets), 0) + cost
    return rest + backward + backlog


@wrong("predict_step", "nothing overlaps")
def prediction_in_sequence(buckets, backward, rest, *ring):
    return rest + backward + sum(transfers(buckets, *ring))


@wrong("predict_step", "before its gradients exist")
def prediction_of_perfect_overlap(buckets, backward, rest, *ring):
    return rest + max(backward, sum(transfers(buckets, *ring)))


@wrong("predict_step", "don't wait for the link")
def prediction_with_no_queue(buckets, backward, rest, *ring):
    return rest + backward + transfers(buckets, *ring)[-1]


@wrong("predict_step", "link never rests")
def prediction_with_no_pause(buckets, backward, rest, *ring):
    return rest + ready_times(buckets, backward)[0] + sum(transfers(buckets, *ring))


@wrong("predict_step", "as long to compute as large ones")
def prediction_by_count(buckets, backward, rest, *ring):
    return rest + link_is_done(ready_times([1] * len(buckets), backward), transfers(buckets, *ring))


@wrong("predict_step", "`rest` is left out")
def prediction_of_backward_only(buckets, backward, rest, *ring):
    return link_is_done(ready_times(buckets, backward), transfers(buckets, *ring))


@wrong("predict_step", "counted twice")
def prediction_with_backward_on_top(buckets, backward, rest, *ring):
    return backward + prediction_by_longest_path(buckets, backward, rest, *ring)


@wrong("predict_step", "reverses `buckets`")
def prediction_from_the_last_bucket(buckets, backward, rest, *ring):
    return prediction_by_longest_path(buckets[::-1], backward, rest, *ring)


@wrong("predict_step", "buckets of a few bytes")
def prediction_a_byte_late(buckets, backward, rest, *ring):
    ready = [moment + backward / sum(buckets) for moment in ready_times(buckets, backward)]
    return rest + link_is_done(ready, transfers(buckets, *ring))


def started(tensor, op=dist.ReduceOp.SUM):
    return dist.all_reduce(tensor, op, async_op=True).get_future()


def averaged(future):
    return future.value()[0].float() / dist.get_world_size()


@right("bf16_hook")
def hook_that_divides_first_and_copies_back(state, bucket):
    buffer = bucket.buffer().div_(dist.get_world_size())
    return started(buffer.bfloat16()).then(lambda future: buffer.copy_(future.wait()[0]))


@right("bf16_hook")
def hook_with_a_future_of_its_own(state, bucket):
    small, result = bucket.buffer().bfloat16(), torch.futures.Future()
    started(small, dist.ReduceOp.AVG).add_done_callback(lambda _: result.set_result(small.float()))
    return result


@right("bf16_hook")
def hook_that_leaves_the_wait_to_a_thread(state, bucket):
    future, result = started(bucket.buffer().bfloat16()), torch.futures.Future()
    threading.Thread(target=lambda: result.set_result(future.then(averaged).wait())).start()
    return result


@wrong("bf16_hook", "summed, not averaged")
def hook_that_sums(state, bucket):
    return started(bucket.buffer().bfloat16()).then(lambda future: future.value()[0].float())


@wrong("bf16_hook", "all_reduce of float16")
def hook_in_float16(state, bucket):
    return started(bucket.buffer().half()).then(averaged)


@wrong("bf16_hook", "one of PyTorch's own hooks")
def hook_that_calls_pytorchs(state, bucket):
    return default_hooks.bf16_compress_hook(state, bucket)


@wrong("bf16_hook", "one of PyTorch's own hooks")
def hook_from_pytorchs_wrapper(state, bucket):
    return default_hooks.bf16_compress_wrapper(default_hooks.allreduce_hook)(state, bucket)


@wrong("bf16_hook", "not the mean over the ranks")
def hook_by_way_of_float16(state, bucket):
    return started(bucket.buffer().half().bfloat16()).then(averaged)


@wrong("bf16_hook", "exactly once")
def hook_that_sends_twice(state, bucket):
    started(bucket.buffer().bfloat16())
    return started(bucket.buffer().bfloat16()).then(averaged)


@wrong("bf16_hook", "doesn't use the default group")
def hook_in_a_group_of_one(state, bucket):
    group = dist.new_group([dist.get_rank()], use_local_synchronization=True)
    work = dist.all_reduce(bucket.buffer().bfloat16(), group=group, async_op=True)
    return work.get_future().then(averaged)


@wrong("bf16_hook", "keeps its own gradients")
def hook_that_drops_the_result(state, bucket):
    buffer = bucket.buffer()
    return started(buffer.bfloat16()).then(lambda _: buffer / dist.get_world_size())


@wrong("bf16_hook", "waits for the all-reduce")
def hook_that_blocks(state, bucket):
    small, result = bucket.buffer().bfloat16(), torch.futures.Future()
    dist.all_reduce(small)
    result.set_result(small.float() / dist.get_world_size())
    return result


@wrong("bf16_hook", "waits for the all-reduce")
def hook_that_waits_for_the_future(state, bucket):
    future = started(bucket.buffer().bfloat16())
    future.wait()
    return future.then(averaged)


@wrong("bf16_hook", "must return a future")
def hook_that_returns_the_work(state, bucket):
    return dist.all_reduce(bucket.buffer().bfloat16(), async_op=True)


@wrong("bf16_hook", "must hold one tensor")
def hook_that_returns_a_list(state, bucket):
    return started(bucket.buffer().bfloat16() / dist.get_world_size())


@wrong("bf16_hook", "gave to `then` raises an error")
def hook_that_divides_the_list(state, bucket):
    future = started(bucket.buffer().bfloat16())
    return future.then(lambda done: done.value() / dist.get_world_size())


def by_cost(costs):
    return np.argsort(costs).tolist()


def dealt(items):
    return items[dist.get_rank() :: dist.get_world_size()]


@right("balanced_batches")
def batches_dearest_first(costs):
    return list(dealt(np.argsort(costs)[::-1]))


@right("balanced_batches")
def batches_in_shuffled_steps(costs):
    steps = torch.tensor(costs).argsort().view(-1, dist.get_world_size()).tolist()
    shared = random.Random(0)
    shared.shuffle(steps)
    return [shared.sample(step, len(step))[dist.get_rank()] for step in steps]


@wrong("balanced_batches", "could be shorter")
def batches_as_they_come(costs):
    return dealt(list(range(len(costs))))


@wrong("balanced_batches", "One rank gets all the costly batches")
def batches_in_blocks(costs):
    return np.split(np.argsort(costs), dist.get_world_size())[dist.get_rank()].tolist()


@wrong("balanced_batches", "in different orders")
def batches_shuffled_by_each_rank(costs):
    own = dealt(by_cost(costs))
    random.Random(dist.get_rank()).shuffle(own)
    return own


@wrong("balanced_batches", "costs, not indices")
def batches_as_costs(costs):
    return dealt(sorted(costs))


@wrong("balanced_batches", "tell them apart")
def batches_looked_up_by_cost(costs):
    return [costs.index(cost) for cost in dealt(sorted(costs))]


@wrong("balanced_batches", "when some batches cost the same")
def batches_with_repeats_left_to_the_end(costs):
    return dealt(sorted(range(len(costs)), key=lambda i: (costs[:i].count(costs[i]), costs[i])))


@wrong("balanced_batches", "could be shorter")
def batches_by_whole_costs(costs):
    return dealt(by_cost([int(cost) for cost in costs]))


@wrong("balanced_batches", "exactly once")
def batches_all_on_every_rank(costs):
    return by_cost(costs)
