from collections import deque
from itertools import product

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from ddpgrade.kit.answers import right, wrong


class Runner:
    """One stage's passes. A subclass changes one thing about them."""

    retain_graph = False

    def __init__(self, stage, batches, criterion, shape, previous, following):
        self.stage, self.criterion, self.shape = stage, criterion, shape
        self.previous, self.following = previous, following
        self.waiting, self.divisor = deque(batches), len(batches)
        self.in_flight, self.handles, self.loss = deque(), [], 0.0

    def receive(self, source):
        dist.recv(tensor := torch.empty(self.shape), source)
        return tensor

    def send(self, tensor, destination):
        self.handles.append(dist.isend(tensor.detach(), destination))

    def oldest(self):
        return self.in_flight.popleft()

    def forward(self):
        x, targets = self.waiting.popleft()
        if self.previous is not None:
            x = self.receive(self.previous).requires_grad_()
        output = self.stage(x)
        if self.following is None:
            output = self.criterion(output, targets) / self.divisor
            self.loss += output.item()
        else:
            self.send(output, self.following)
        self.in_flight.append((x, output))

    def backward(self):
        x, output = self.oldest()
        gradient = None if self.following is None else self.receive(self.following)
        output.backward(gradient, retain_graph=self.retain_graph)
        if self.previous is not None:
            self.send(x.grad, self.previous)

    def run(self, order=None):
        for letter in order or "F" * len(self.waiting) + "B" * len(self.waiting):
            self.forward() if letter == "F" else self.backward()
        for handle in self.handles:
            handle.wait()
        return self.loss


class Blocking(Runner):
    def send(self, tensor, destination):
        dist.send(tensor.detach(), destination)


class NewestFirst(Runner):
    def oldest(self):
        return self.in_flight.pop()


@right("gpipe")
def without_blocking(*arguments):
    return Runner(*arguments).run()


@right("gpipe")
def backward_in_reverse(*arguments):
    return type("Both", (Blocking, NewestFirst), {})(*arguments).run()


@wrong("gpipe", "the sum of the losses")
def undivided(*arguments):
    runner = Runner(*arguments)
    runner.divisor = 1
    return runner.run()


@wrong("gpipe", "passes are in the wrong order")
def one_at_a_time(stage, batches, *arguments):
    return Runner(stage, batches, *arguments).run("FB" * len(batches))


@wrong("gpipe", "gradients aren't those of one process")
def with_one_buffer(*arguments):
    class Reusing(Blocking):
        def receive(self, source):
            return buffers[int(source == self.previous)].copy_(super().receive(source)).detach()

    buffers = torch.empty(2, *arguments[3])
    return Reusing(*arguments).run()


@wrong("gpipe", "something that is None")
def taking_rank_0_for_none(stage, batches, criterion, shape, previous, following):
    return Runner(stage, batches, criterion, shape, previous or None, following or None).run()


@wrong("gpipe", "waits for later micro-batches")
def receiving_everything_first(*arguments):
    class Hoarding(Runner):
        def receive(self, source):
            if not arrived:
                arrived.extend(Runner.receive(self, source) for _ in range(self.divisor))
            return arrived.popleft()

    arrived = deque()
    return Hoarding(*arguments).run()


@wrong("gpipe", "holds a result back")
def sending_everything_last(*arguments):
    class Holding(Runner):
        def send(self, *message):
            held.append(message)
            while len(held) % self.divisor == 0 and self.sent < len(held):
                super().send(*held[self.sent])
                self.sent += 1

    held, Holding.sent = [], 0
    return Holding(*arguments).run()


@wrong("gpipe", "returns the wrong loss")
def returning_the_sum(stage, batches, *arguments):
    return Runner(stage, batches, *arguments).run() * len(batches)


@wrong("gpipe", "PyTorch's own version")
def from_the_library(stage, *arguments):
    from torch.distributed.pipelining import PipelineStage

    PipelineStage(stage, dist.get_rank(), dist.get_world_size(), torch.device("cpu"))


@right("order_1f1b")
def by_counting(stage, stages, count):
    order = ""
    while len(order) < 2 * count:
        begun, ended = order.count("F"), order.count("B")
        order += "F" if begun < count and begun - ended < stages - stage else "B"
    return order


@right("order_1f1b")
def with_a_warm_up(stage, stages, count):
    warm_up = min(stages - stage - 1, count)
    return "F" * warm_up + "FB" * (count - warm_up) + "B" * warm_up


@wrong("order_1f1b", "too many micro-batches are in flight")
def alike_on_all_stages(stage, stages, count):
    return by_counting(0, stages, count)


@wrong("order_1f1b", "while a forward pass is allowed")
def alternating_at_once(stage, stages, count):
    return "FB" * count


@wrong("order_1f1b", "one forward pass for each")
def for_many_micro_batches_only(stage, stages, count):
    return by_counting(stage, stages, max(count, stages - stage))


@wrong("order_1f1b", "one backward pass for each")
def without_draining(stage, stages, count):
    return by_counting(stage, stages, count).rstrip("B")


@wrong("order_1f1b", "must return a str")
def as_a_list(stage, stages, count):
    return list(by_counting(stage, stages, count))


@right("run_order")
def in_order(order, *arguments):
    return Runner(*arguments).run(order)


@right("run_order")
def with_receives_started_early(order, stage, batches, criterion, shape, previous, following):
    class Early(Runner):
        def receive(self, source):
            tensor, handle = started[source].popleft()
            handle.wait()
            return tensor

    started = {source: deque() for source in (previous, following) if source is not None}
    for source, _ in product(started, batches):
        started[source].append((tensor := torch.empty(shape), dist.irecv(tensor, source)))
    return Early(stage, batches, criterion, shape, previous, following).run(order)


@wrong("run_order", "each wait for the other to receive")
def with_blocking_sends(order, *arguments):
    return Blocking(*arguments).run(order)


@wrong("run_order", "passes are in the wrong order")
def always_gpipe(order, *arguments):
    return Runner(*arguments).run()


@wrong("run_order", "gradients aren't those of one process")
def newest_first(order, *arguments):
    return NewestFirst(*arguments).run(order)


@wrong("run_order", "doesn't free its activations")
def keeping_the_graphs(order, *arguments):
    class Keeping(Runner):
        retain_graph = True

        def oldest(self):
            kept.append(super().oldest())
            return kept[-1]

    kept = []
    return Keeping(*arguments).run(order)


def rows_and_columns(replicas, stages):
    rows = [list(range(start, start + stages)) for start in range(0, replicas * stages, stages)]
    return rows, [list(column) for column in zip(*rows, strict=True)]


def my_group(teams):
    groups = [dist.new_group(team) for team in teams]
    return next(group for group, team in zip(groups, teams, strict=True) if dist.get_rank() in team)


@right("mesh_groups")
def by_membership(replicas, stages):
    rows, columns = rows_and_columns(replicas, stages)
    return my_group(columns), my_group(rows)


@right("mesh_groups")
def by_enumeration(replicas, stages):
    teams = reversed(rows_and_columns(replicas, stages))
    return [dist.new_subgroups_by_enumeration(each)[0] for each in teams]


@wrong("mesh_groups", "groups are swapped")
def swapped(replicas, stages):
    return by_membership(replicas, stages)[::-1]


@wrong("mesh_groups", "don't all create the same groups")
def only_its_own(replicas, stages):
    rows, columns = rows_and_columns(replicas, stages)
    replica, stage = divmod(dist.get_rank(), stages)
    return dist.new_group(columns[stage]), dist.new_group(rows[replica])


@wrong("mesh_groups", "data group has the wrong ranks")
def filled_by_columns(replicas, stages):
    return by_membership(stages, replicas)[::-1]


@wrong("mesh_groups", "a group that this rank isn't in")
def keeping_the_last(replicas, stages):
    teams = reversed(rows_and_columns(replicas, stages))
    return [[dist.new_group(team) for team in each][-1] for each in teams]


@wrong("mesh_groups", "a pair of process groups")
def as_lists(replicas, stages):
    return [dist.get_process_group_ranks(group) for group in by_membership(replicas, stages)]


@wrong("mesh_groups", "PyTorch's own version")
def from_a_device_mesh(replicas, stages):
    return init_device_mesh("cpu", (replicas, stages)).get_all_groups()


def plans(job, in_flight=min, slots=lambda count, stages: count + stages - 1, nodes=True):
    found = {}
    sizes = [size for size in range(1, job.gpus + 1) if job.gpus % size == 0]
    for replicas, stages, tensor in product(sizes, repeat=3):
        left = job.microbatches % replicas, job.blocks % stages, job.heads % tensor
        if (
            replicas * stages * tensor != job.gpus
            or any(left)
            or nodes * job.gpus_per_node % tensor
        ):
            continue
        count, weights = job.microbatches / replicas, job.weights / stages / tensor
        if (
            16 * weights + in_flight(stages, count) * job.activations / stages / tensor
            <= job.memory
        ):
            slot = (job.seconds + job.traffic * (tensor - 1)) / stages / tensor
            sending = 4 * weights * (1 - 1 / replicas) / job.bandwidth
            found[replicas, stages, tensor] = slots(count, stages) * slot + sending
    return found


@right("plan_layouts")
def every_layout(job):
    return plans(job)


@right("plan_layouts")
def fastest_first(job):
    return dict(sorted(plans(job).items(), key=lambda item: item[1]))


@wrong("plan_layouts", "leaves out the bubble")
def without_a_bubble(job):
    return plans(job, slots=lambda count, stages: count)


@wrong("plan_layouts", "one slot too many")
def with_a_slot_for_each_stage(job):
    return plans(job, slots=lambda count, stages: count + stages)


@wrong("plan_layouts", "doesn't fit in memory")
def with_one_in_flight(job):
    return plans(job, in_flight=lambda stages, count: 1)


@wrong("plan_layouts", "leaves out a possible layout")
def with_a_full_pipeline_always(job):
    return plans(job, in_flight=lambda stages, count: stages)


@wrong("plan_layouts", "don't fit the nodes")
def across_nodes(job):
    return plans(job, nodes=False)
