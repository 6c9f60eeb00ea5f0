import math
import threading
from contextlib import contextmanager, suppress
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import pad
from torch.nn.parallel import DistributedDataParallel

from ddpgrade.kit.answers import right, wrong


def place():
    rank, size = dist.get_rank(), dist.get_world_size()
    return rank, size, (rank + 1) % size, (rank - 1) % size


def shift(outgoing, like):
    _, _, after, before = place()
    incoming = torch.empty_like(like)
    handle = dist.isend(outgoing, after)
    dist.recv(incoming, before)
    handle.wait()
    return incoming


def ring(chunks, shift=shift, second=torch.Tensor.copy_, rounds=None):
    rank, size, _, _ = place()
    for turn in range(2 * (size - 1) if rounds is None else rounds):
        due = chunks[(rank - turn - 1) % size]
        incoming = shift(chunks[(rank - turn) % size], due)
        (torch.Tensor.add_ if turn < size - 1 else second)(due, incoming)


def pieces(tensor):
    return tensor.tensor_split(dist.get_world_size())


@right("ring_all_reduce")
def ring_of_views(tensor):
    ring(pieces(tensor))


@right("ring_all_reduce")
def ring_padded_and_batched(tensor):
    _, size, after, before = place()

    def batched(outgoing, like):
        incoming = torch.empty_like(like)
        ops = [dist.P2POp(dist.irecv, incoming, before), dist.P2POp(dist.isend, outgoing, after)]
        for handle in dist.batch_isend_irecv(ops):
            handle.wait()
        return incoming

    padded = pad(tensor, (0, -len(tensor) % size))
    ring(padded.view(size, -1), batched)
    return tensor.copy_(padded[: len(tensor)])


@right("ring_all_reduce")
def ring_taking_turns_with_a_long_last_chunk(tensor):
    rank, size, after, before = place()

    def blocking(outgoing, like):
        incoming = torch.empty_like(like)
        if rank == 0:
            dist.send(outgoing, after)
        dist.recv(incoming, None if len(like) else before)  # an empty one needs a source
        if rank != 0:
            dist.send(outgoing, after)
        return incoming

    ring(tensor.tensor_split([len(tensor) // size * i for i in range(1, size)]), blocking)


@wrong("ring_all_reduce", "it uses a collective")
def ring_by_collective(tensor):
    dist.all_reduce(tensor)


@wrong("ring_all_reduce", "2.00 times the tensor")
def ring_of_whole_tensors(tensor):
    travelling = tensor.clone()
    for _ in range(dist.get_world_size() - 1):
        travelling = shift(travelling, tensor)
        tensor += travelling


@wrong("ring_all_reduce", "don't follow the ring")
def star_through_rank_0(tensor):
    rank, size, _, _ = place()
    if rank:
        dist.send(tensor, 0)
        dist.recv(tensor, 0)
        return
    for peer in range(1, size):
        dist.recv(incoming := torch.empty_like(tensor), peer)
        tensor += incoming
    for peer in range(1, size):
        dist.send(tensor, peer)


@wrong("ring_all_reduce", "it would hang")
def ring_where_all_send_first(tensor):
    _, _, after, before = place()

    def blocking(outgoing, like):
        dist.send(outgoing, after)
        dist.recv(incoming := torch.empty_like(like), before)
        return incoming

    ring(pieces(tensor), blocking)


@wrong("ring_all_reduce", "doesn't divide the length")
def ring_by_chunk(tensor):
    ring(tensor.chunk(dist.get_world_size()))


@wrong("ring_all_reduce", "a send and its recv have different shapes")
def ring_receiving_the_size_it_sends(tensor):
    ring(pieces(tensor), lambda outgoing, like: shift(outgoing, outgoing))


@wrong("ring_all_reduce", "the last elements are left out")
def ring_without_the_remainder(tensor):
    ring(pieces(tensor[: len(tensor) - len(tensor) % dist.get_world_size()]))


@wrong("ring_all_reduce", "only part of the tensor")
def ring_first_half_only(tensor):
    ring(pieces(tensor), rounds=dist.get_world_size() - 1)


@wrong("ring_all_reduce", "replace what is there")
def ring_adding_in_both_halves(tensor):
    ring(pieces(tensor), second=torch.Tensor.add_)


@wrong("ring_all_reduce", "doesn't leave it in the tensor")
def ring_on_a_copy(tensor):
    ring(pieces(total := tensor.clone()))
    return total


@wrong("ring_all_reduce", "drops a handle")
def ring_never_waiting_for_irecv(tensor):
    _, _, after, before = place()

    def hasty(outgoing, like):
        dist.irecv(incoming := torch.empty_like(like), before)
        dist.send(outgoing, after)
        return incoming

    ring(pieces(tensor), hasty)


@wrong("ring_all_reduce", "before it has arrived")
def ring_reading_before_the_wait(tensor):
    _, _, after, before = place()

    def hasty(outgoing, like):
        handle = dist.irecv(incoming := torch.empty_like(like), before)
        dist.send(outgoing, after)
        early = incoming.clone()
        handle.wait()
        return early

    ring(pieces(tensor), hasty)


@wrong("ring_all_reduce", "another dtype than it sends")
def ring_receiving_into_the_default_dtype(tensor):
    ring(pieces(tensor), lambda outgoing, like: shift(outgoing, torch.empty(len(like))))


@wrong("ring_all_reduce", "the sum loses digits")
def ring_in_float32(tensor):
    ring(pieces(total := tensor.float()))
    tensor.copy_(total)


@wrong("ring_all_reduce", "the sum loses digits")
def ring_adding_in_float64(tensor):
    ring(pieces(tensor), second=lambda due, incoming: due.copy_(incoming.double()))


@wrong("ring_all_reduce", "changes a tensor that is still on its way")
def ring_clearing_what_it_sends(tensor):
    _, _, after, before = place()

    def hasty(outgoing, like):
        handle = dist.isend(sent := outgoing.clone(), after)
        dist.recv(incoming := torch.empty_like(like), before)
        sent.zero_()
        handle.wait()
        return incoming

    ring(pieces(tensor), hasty)


@right("naive_ddp")
class Naive(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module
        self.size = dist.get_world_size()
        self.trained = [p for p in module.parameters() if p.requires_grad]
        self.copy_state()

    def state(self):
        return [tensor.detach() for tensor in (*self.parameters(), *self.buffers())]

    def copy_state(self):
        for tensor in self.state():
            dist.broadcast(tensor, src=0)

    def forward(self, *args, **kwargs):
        return self.module(*args, **kwargs)

    def finish_gradient_sync(self):
        for parameter in self.trained:
            dist.all_reduce(parameter.grad, op=dist.ReduceOp.AVG)


class ByObjects:
    def copy_state(self):
        dist.broadcast_object_list(box := self.state())
        for tensor, first in zip(self.state(), box, strict=True):
            tensor.copy_(first)


@right("naive_ddp")
class NaiveByObjectsAndOneRing(ByObjects, Naive):
    def finish_gradient_sync(self):
        ring_of_views(flat := flatten(self.trained))
        for parameter, piece in unflatten(flat / self.size, self.trained):
            parameter.grad = piece


def flatten(parameters):
    return torch.cat([parameter.grad.flatten() for parameter in parameters])


def unflatten(flat, parameters):
    split = flat.split([parameter.numel() for parameter in parameters])
    return [(p, piece.view_as(p)) for p, piece in zip(parameters, split, strict=True)]


@wrong("naive_ddp", "a rank keeps its own gradients")
class NaiveReducingCopies(Naive):
    def finish_gradient_sync(self):
        dist.all_reduce(flatten(self.trained))


@wrong("naive_ddp", "In step 2, rank 0 made no call there")
class NaiveUsingUpAGenerator(Naive):
    def __init__(self, module):
        super().__init__(module)
        self.trained = (p for p in module.parameters() if p.requires_grad)


@wrong("naive_ddp", "a .grad that is None")
class NaiveReducingFrozenToo(Naive):
    def finish_gradient_sync(self):
        for parameter in self.parameters():
            dist.all_reduce(parameter.grad, op=dist.ReduceOp.AVG)


@wrong("naive_ddp", "rank 0's own values are overwritten")
class NaiveFromTheLastRank(Naive):
    def copy_state(self):
        for tensor in self.state():
            dist.broadcast(tensor, src=self.size - 1)


@wrong("naive_ddp", "a buffer that isn't persistent")
class NaiveCopyingTheStateDict(Naive):
    def state(self):
        return self.module.state_dict().values()


@wrong("naive_ddp", "some buffers differ")
class NaiveCopyingOnlyFloats(Naive):
    def state(self):
        return [tensor for tensor in super().state() if tensor.is_floating_point()]


@wrong("naive_ddp", "Wrapping changes its head.seen")
class NaiveCopyingAllInOneDtype(Naive):
    def copy_state(self):
        dist.broadcast(flat := torch.cat([tensor.flatten() for tensor in self.state()]), src=0)
        for tensor, piece in unflatten(flat, self.state()):
            tensor.copy_(piece)


@wrong("naive_ddp", "unties the weights")
class NaiveMakingNewParameters(Naive):
    def copy_state(self):
        super().copy_state()
        for layer in self.modules():
            for name, parameter in layer.named_parameters(recurse=False):
                setattr(layer, name, nn.Parameter(parameter.clone(), parameter.requires_grad))
        self.trained = [p for p in self.parameters() if p.requires_grad]


@wrong("naive_ddp", "uses PyTorch's DistributedDataParallel")
class NaiveLettingDDPCopy(Naive):
    def copy_state(self):
        DistributedDataParallel(self.module)


@wrong("naive_ddp", "the gradients lose digits")
class NaiveReducingInFloat32(Naive):
    def finish_gradient_sync(self):
        dist.all_reduce(flat := flatten(self.trained).float(), op=dist.ReduceOp.AVG)
        for parameter, piece in unflatten(flat, self.trained):
            parameter.grad.copy_(piece)


@wrong("naive_ddp", "frozen parameters get a gradient")
class NaiveFillingInZeros(Naive):
    def finish_gradient_sync(self):
        for parameter in self.parameters():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        super().finish_gradient_sync()


@wrong("naive_ddp", "doesn't return the module's result")
class NaiveWithoutReturn(Naive):
    def forward(self, *args, **kwargs):
        self.module(*args, **kwargs)


@wrong("naive_ddp", "doesn't accept all of the module's arguments")
class NaiveWithOneArgument(Naive):
    def forward(self, inputs):
        return self.module(inputs)


@wrong("naive_ddp", "it communicates during backward()")
@right("overlap_ddp")
class Overlap(Naive):
    def __init__(self, module):
        super().__init__(module)
        self.pending = []
        self.hooks = [p.register_post_accumulate_grad_hook(self.start) for p in self.hooked()]

    def hooked(self):
        return self.trained

    def start(self, parameter):
        self.pending.append((dist.all_reduce(parameter.grad, async_op=True), parameter.grad))

    def finish_gradient_sync(self):
        for handle, gradient in self.pending:
            self.complete(handle, gradient)
        self.pending.clear()

    def complete(self, handle, gradient):
        handle.wait()
        gradient /= self.size


@right("overlap_ddp")
class OverlapDividingFirst(ByObjects, Overlap):
    def start(self, parameter):
        parameter.grad.data /= self.size
        super().start(parameter)

    def complete(self, handle, gradient):
        handle.wait(timedelta(seconds=30))


@right("overlap_ddp")
class OverlapByFutures(Overlap):
    def start(self, parameter):
        future = dist.all_reduce(parameter.grad, async_op=True).get_future()
        self.pending.append(future.then(lambda done: done.wait()[0].div_(self.size)))

    def finish_gradient_sync(self):
        torch.futures.wait_all(self.pending)
        self.pending = []


@right("overlap_ddp")
class OverlapByTensorHooksAndPolling(Naive):
    def __init__(self, module):
        super().__init__(module)
        self.pending = {}
        for parameter in self.trained:
            parameter.register_hook(lambda gradient, p=parameter: self.start(p, gradient))

    def start(self, parameter, gradient):
        wide = gradient.double().contiguous()
        self.pending[parameter] = dist.all_reduce(wide, dist.ReduceOp.AVG, async_op=True), wide

    def finish_gradient_sync(self):
        for parameter, (handle, wide) in self.pending.items():
            while not handle.is_completed():
                pass
            parameter.grad = wide.to(parameter.dtype)


@wrong("overlap_ddp", "a blocking all-reduce holds up")
class BlockingHook(Overlap):
    def start(self, parameter):
        dist.all_reduce(parameter.grad, op=dist.ReduceOp.AVG)


@wrong("overlap_ddp", "a blocking call returns no handle")
class BlockingHookThatExpectsAHandle(Overlap):
    def start(self, parameter):
        self.pending.append((dist.all_reduce(parameter.grad), parameter.grad))


@wrong("overlap_ddp", "In step 1, rank 0 started 9 of its 9 all-reduces outside")
class ReducingInFinish(Overlap):
    def hooked(self):
        return []

    def finish_gradient_sync(self):
        for parameter in self.trained:
            self.start(parameter)
        super().finish_gradient_sync()


@wrong("overlap_ddp", "it waits during the backward pass")
class WaitingAtOnce(Overlap):
    def start(self, parameter):
        super().start(parameter)
        self.pending[-1][0].wait()


@wrong("overlap_ddp", "it waits during the backward pass")
class WaitingAtOnceOnAFuture(OverlapByFutures):
    def start(self, parameter):
        super().start(parameter)
        self.pending[-1].wait()


@wrong("overlap_ddp", "it waits during the backward pass")
class SpinningInTheHook(Overlap):
    def start(self, parameter):
        super().start(parameter)
        while not self.pending[-1][0].is_completed():
            pass


@wrong("overlap_ddp", "the sum, not the mean")
class SumNotMean(Overlap):
    def complete(self, handle, gradient):
        handle.wait()


@wrong("overlap_ddp", "of 3, they are the ranks' sum divided by 2.")
class DividingByTwo(Overlap):
    def complete(self, handle, gradient):
        handle.wait()
        gradient /= 2


@wrong("overlap_ddp", "the frozen parameters are not copied")
class FrozenNotCopied(Overlap):
    def state(self):
        return [tensor.detach() for tensor in (*self.trained, *self.buffers())]


@wrong("overlap_ddp", "the buffers are not copied")
class BuffersNotCopied(Overlap):
    def state(self):
        return [parameter.detach() for parameter in self.parameters()]


@wrong("overlap_ddp", "don't start from rank 0's weights")
class NoBroadcast(Overlap):
    def state(self):
        return []


@wrong("overlap_ddp", "doesn't wait for its broadcasts")
class BroadcastNotWaitedFor(Overlap):
    def copy_state(self):
        for tensor in self.state():
            dist.broadcast(tensor, src=0, async_op=True)


@wrong("overlap_ddp", "a tied weight is reduced twice")
class TiedReducedTwice(Overlap):
    def hooked(self):
        owned = (p for layer in self.modules() for p in layer.parameters(recurse=False))
        return [parameter for parameter in owned if parameter.requires_grad]


@wrong("overlap_ddp", "without waiting for 9 of 9")
class NeverWaiting(OverlapDividingFirst):
    def complete(self, handle, gradient):
        pass


@wrong("overlap_ddp", "without waiting for 8 of 9")
class WaitingForTheLastOnly(OverlapDividingFirst):
    def finish_gradient_sync(self):
        self.pending[-1][0].wait()


@wrong("overlap_ddp", "changes a tensor that is still on its way")
class DividingBeforeTheWait(Overlap):
    def complete(self, handle, gradient):
        gradient.data /= self.size
        handle.wait()


@wrong("overlap_ddp", "In step 2, rank 0 started 9 of its 9 all-reduces outside")
class OverlappingOnTheFirstStepOnly(Overlap):
    def finish_gradient_sync(self):
        if not self.pending:
            Naive.finish_gradient_sync(self)
        super().finish_gradient_sync()
        for hook in self.hooks:
            hook.remove()


@wrong("overlap_ddp", "The first step was right")
class KeepingOldHandles(Overlap):
    def finish_gradient_sync(self):
        for handle, gradient in self.pending:
            self.complete(handle, gradient)


@wrong("overlap_ddp", "forward drops keyword arguments")
class DroppingKeywords(Overlap):
    def forward(self, *args, **kwargs):
        return self.module(*args)


@wrong("overlap_ddp", "a hook on a frozen parameter")
class HookingFrozen(Overlap):
    def hooked(self):
        return self.parameters()


@wrong("overlap_ddp", "all but over")
class StartingInTheLastHook(Overlap):
    seen = 0

    def start(self, parameter):
        self.seen += 1
        if self.seen % len(self.trained) == 0:
            for each in self.trained:
                super().start(each)


@wrong("overlap_ddp", "saved for the end of the backward pass")
class SendingOneGradientEarly(Overlap):
    held = ()

    def start(self, parameter):
        self.held += (parameter,)
        if len(self.held) == 1:
            super().start(parameter)
        if len(self.held) == len(self.trained):
            for each in self.held[1:]:
                super().start(each)
            self.held = ()


@wrong("overlap_ddp", "all but over")
class StartingInAnEndOfBackwardCallback(Overlap):
    def start(self, parameter):
        engine = torch.autograd.Variable._execution_engine
        engine.queue_callback(lambda: Overlap.start(self, parameter))


@wrong("overlap_ddp", "by all_reduce alone")
class ReducingByRingInFinish(Overlap):
    def complete(self, handle, gradient):
        handle.wait()
        ring_of_views(gradient.view(-1))
        gradient /= self.size**2


@wrong("overlap_ddp", "a thread of its own")
class ReducingInThreads(Overlap):
    def start(self, parameter):
        thread = threading.Thread(target=Overlap.start, args=(self, parameter))
        thread.start()
        thread.join()


@wrong("overlap_ddp", "uses PyTorch's DistributedDataParallel")
class BorrowingDDP(DistributedDataParallel):
    def finish_gradient_sync(self):
        pass


@wrong("overlap_ddp", "`.module` is not the module")
class HidingTheModule(Overlap):
    def __init__(self, module):
        super().__init__(nn.Sequential(module))


@right("plan_buckets")
def plan_by_sums(sizes, cap):
    plan = []
    for index, size in enumerate(sizes):
        if plan and sum(sizes[i] for i in plan[-1]) + size <= cap:
            plan[-1].append(index)
        else:
            plan.append([index])
    return plan


@right("plan_buckets")
def plan_by_longest_prefix(sizes, cap, start=0):
    if start == len(sizes):
        return []
    ends = range(start + 1, len(sizes) + 1)
    end = max((end for end in ends if sum(sizes[start:end]) <= cap), default=start + 1)
    return [list(range(start, end)), *plan_by_longest_prefix(sizes, cap, end)]


@wrong("plan_buckets", "over the cap")
def plan_closing_too_late(sizes, cap):
    plan = []
    for index in range(len(sizes)):
        if not plan or sum(sizes[i] for i in plan[-1]) >= cap:
            plan.append([])
        plan[-1].append(index)
    return plan


@wrong("plan_buckets", "the next gradient still fits")
def plan_staying_below_the_cap(sizes, cap):
    return plan_by_sums(sizes, cap - 1)


@wrong("plan_buckets", "still open when the loop ends")
def plan_without_the_last(sizes, cap):
    return plan_by_sums(sizes, cap)[:-1]


@wrong("plan_buckets", "a bucket is empty")
def plan_closing_an_empty_bucket(sizes, cap):
    return [[]] * (not sizes or sizes[0] > cap) + plan_by_sums(sizes, cap)


@wrong("plan_buckets", "the order has changed")
def plan_from_the_last(sizes, cap):
    return [[len(sizes) - 1 - i for i in bucket] for bucket in plan_by_sums(sizes[::-1], cap)]


@wrong("plan_buckets", "over the cap")
def plan_with_a_byte_to_spare(sizes, cap):
    return plan_by_sums(sizes, cap + 1)


@wrong("plan_buckets", "sizes, not indices")
def plan_of_sizes(sizes, cap):
    return [[sizes[index] for index in bucket] for bucket in plan_by_sums(sizes, cap)]


@right("bucket_ddp")
class Buckets(Overlap):
    def __init__(self, module, cap=2**20):
        super().__init__(module)
        self.cap = cap
        order = self.trained[::-1]
        plan = plan_by_sums([self.measure(parameter) for parameter in order], cap)
        self.buckets = [[order[index] for index in bucket] for bucket in plan]
        self.number = {p: number for number, bucket in enumerate(self.buckets) for p in bucket}
        self.counts = [0] * len(plan)

    def measure(self, parameter):
        return parameter.nbytes

    def start(self, parameter):
        number = self.number[parameter]
        self.counts[number] += 1
        if self.counts[number] == len(self.buckets[number]):
            self.send(self.buckets[number])

    def send(self, bucket):
        flat = flatten(bucket)
        self.pending.append((dist.all_reduce(flat, async_op=True), (flat, bucket)))

    def finish_gradient_sync(self):
        super().finish_gradient_sync()
        self.counts = [0] * len(self.buckets)

    def complete(self, handle, sent):
        handle.wait()
        for parameter, piece in unflatten(*sent):
            parameter.grad.copy_(piece / self.size)


@right("bucket_ddp")
@wrong("no_sync_ddp", "no method no_sync()")
class BucketsFilledInOrderOfArrival(Buckets):
    open, seen = (), 0

    def start(self, parameter):
        if self.open and sum(p.nbytes for p in self.open) + parameter.nbytes > self.cap:
            self.flush()
        self.open, self.seen = (*self.open, parameter), self.seen + 1
        if self.seen % len(self.trained) == 0:
            self.flush()

    def flush(self):
        self.send(self.open)
        self.open = ()


@right("bucket_ddp")
class BucketsAsViewsSentInTurn(Buckets):
    def __init__(self, module, cap):
        super().__init__(module, cap)
        storage = self.trained[0].new_zeros(sum(parameter.numel() for parameter in self.trained))
        self.flats = storage.split([sum(p.numel() for p in bucket) for bucket in self.buckets])
        self.views = dict(unflatten(storage, self.trained[::-1]))

    def start(self, parameter):
        parameter.grad = self.views[parameter].copy_(parameter.grad)
        self.counts[self.number[parameter]] += 1
        for number in range(len(self.pending), len(self.buckets)):
            if self.counts[number] < len(self.buckets[number]):
                break
            flat = self.flats[number]
            self.pending.append((dist.all_reduce(flat, async_op=True), flat))

    complete = Overlap.complete


@right("bucket_ddp")
class BucketsPlannedFirstParameterFirst(Buckets):
    def __init__(self, module, cap):
        super().__init__(module, cap)
        plan = plan_by_sums([parameter.nbytes for parameter in self.trained], cap)
        self.buckets = [[self.trained[index] for index in bucket] for bucket in plan]
        self.number = {p: number for number, bucket in enumerate(self.buckets) for p in bucket}
        self.counts = [0] * len(plan)


@wrong("bucket_ddp", "a full bucket is held back")
class BucketsHeldBackAfterTheFirst(Buckets):
    def send(self, bucket):
        if bucket is self.buckets[0]:
            super().send(bucket)
        if sum(self.counts) == len(self.trained):
            for later in self.buckets[1:]:
                super().send(later)


@wrong("bucket_ddp", "a full bucket is held back")
class BucketsHeldBackUnlessOfOneGradient(Buckets):
    def send(self, bucket):
        if len(bucket) == 1:
            super().send(bucket)
        if sum(self.counts) == len(self.trained):
            for later in self.buckets:
                if len(later) > 1:
                    super().send(later)


@wrong("bucket_ddp", "the buckets are not filled")
class BucketsOfHalfTheCap(Buckets):
    def measure(self, parameter):
        return 2 * parameter.nbytes


@wrong("bucket_ddp", "were float64 here")
class BucketsOfFourBytesAnElement(Buckets):
    def measure(self, parameter):
        return 4 * parameter.numel()


@wrong("bucket_ddp", "taken for ready because it isn't None")
class BucketsFullWhenNoGradIsNone(Buckets):
    def start(self, parameter):
        bucket = self.buckets[self.number[parameter]]
        if all(p.grad is not None for p in bucket):
            self.send(bucket)


@wrong("bucket_ddp", "the buckets are not filled")
class BucketForEachGradient(Buckets):
    def measure(self, parameter):
        return math.inf


@wrong("bucket_ddp", "over the cap")
class BucketsCountedInElements(Buckets):
    def measure(self, parameter):
        return parameter.numel()


@wrong("bucket_ddp", "no all-reduce is started")
class BucketsNeverReset(Buckets):
    finish_gradient_sync = Overlap.finish_gradient_sync


@wrong("bucket_ddp", "a rank keeps its own gradients")
class BucketsUnpackedBeforeTheWait(Buckets):
    def complete(self, handle, sent):
        for parameter, piece in unflatten(*sent):
            parameter.grad.copy_(piece / self.size)
        handle.wait()


@wrong("bucket_ddp", "some gradients are never sent")
class BucketsWithTheLastLeftOpen(BucketsFilledInOrderOfArrival):
    def start(self, parameter):
        self.seen = 0
        super().start(parameter)

    def finish_gradient_sync(self):
        super().finish_gradient_sync()
        self.open = ()


@wrong("bucket_ddp", "a .grad that is None")
class BucketsSentByTheirLastMember(Buckets):
    def start(self, parameter):
        if parameter is (bucket := self.buckets[self.number[parameter]])[-1]:
            self.send(bucket)


class Switch:
    syncing = True

    def start(self, parameter):
        if self.syncing:
            super().start(parameter)

    @contextmanager
    def no_sync(self):
        self.syncing = False
        try:
            yield
        finally:
            self.syncing = True


@right("no_sync_ddp")
class QuietBuckets(Switch, Buckets):
    pass


@right("no_sync_ddp")
class QuietByRemovingHooks(Overlap):
    @contextmanager
    def no_sync(self):
        for hook in self.hooks:
            hook.remove()
        try:
            yield
        finally:
            self.hooks = [p.register_post_accumulate_grad_hook(self.start) for p in self.trained]


@wrong("no_sync_ddp", "it communicates under no_sync()")
class QuietInNameOnly(QuietBuckets):
    start = Buckets.start


@wrong("no_sync_ddp", "beginning with barrier")
class QuietButForABarrier(QuietBuckets):
    @contextmanager
    def no_sync(self):
        with super().no_sync():
            yield
        dist.barrier()


@wrong("no_sync_ddp", "leaves communication switched off")
class QuietWithoutFinally(QuietBuckets):
    @contextmanager
    def no_sync(self):
        self.syncing = False
        yield
        self.syncing = True


@wrong("no_sync_ddp", "gets no context manager")
class QuietWithoutYield(QuietBuckets):
    @contextmanager
    def no_sync(self):
        self.syncing = False


@wrong("no_sync_ddp", "swallows exceptions")
class QuietAboutExceptionsToo(QuietBuckets):
    @contextmanager
    def no_sync(self):
        self.syncing = False
        with suppress(Exception):
            yield
        self.syncing = True


@wrong("no_sync_ddp", "an attribute hides the method no_sync()")
class QuietWithAFlagOfTheSameName(QuietBuckets):
    def __init__(self, module):
        super().__init__(module)
        self.no_sync = False


@wrong("no_sync_ddp", "the pass after no_sync() sends nothing")
class QuietButCounting(QuietBuckets):
    start = Buckets.start

    def send(self, bucket):
        if self.syncing:
            super().send(bucket)


@wrong("no_sync_ddp", "the passes under no_sync() are lost")
class QuietSendingTheLastPassOnly(Switch, OverlapByTensorHooksAndPolling):
    def start(self, parameter, gradient):
        if self.syncing:
            OverlapByTensorHooksAndPolling.start(self, parameter, gradient)
