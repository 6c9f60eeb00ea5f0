import signal

import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
from torch import nn
from torch.autograd import Function
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from ddpgrade.kit.answers import right, wrong


def summed(tensor):
    dist.all_reduce(total := tensor.clone())
    return total


def gathered(tensor):
    pieces = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(pieces, tensor)
    return pieces


def my_rows(tensor):
    return tensor.chunk(dist.get_world_size())[dist.get_rank()]


@right("all_reduce_sum")
class Sum(Function):
    forward = staticmethod(lambda ctx, x: summed(x))
    backward = staticmethod(lambda ctx, gradient: summed(gradient))


@right("all_reduce_sum")
class SumByGathering(Function):
    forward = staticmethod(lambda ctx, x: sum(gathered(x)))
    backward = staticmethod(lambda ctx, gradient: SumByGathering.apply(gradient))


@wrong("all_reduce_sum", "this rank's loss alone")
class SumWithoutAWayBack(Sum):
    backward = staticmethod(lambda ctx, gradient: gradient)


@wrong("all_reduce_sum", "averages the ranks' gradients")
class SumThatAverages(Sum):
    backward = staticmethod(lambda ctx, gradient: summed(gradient) / dist.get_world_size())


@wrong("all_reduce_sum", "multiplies its own gradient")
class SumThatMultiplies(Sum):
    backward = staticmethod(lambda ctx, gradient: gradient * dist.get_world_size())


@wrong("all_reduce_sum", "changes its input")
class SumInPlace(Sum):
    forward = staticmethod(lambda ctx, x: dist.all_reduce(x) or x.clone())


@wrong("all_reduce_sum", "changes the gradient that it is given")
class SumOfGradientsInPlace(Sum):
    backward = staticmethod(lambda ctx, gradient: dist.all_reduce(gradient) or gradient)


@wrong("all_reduce_sum", "returns no gradient")
class SumThatReturnsTheCall(Sum):
    backward = staticmethod(lambda ctx, gradient: dist.all_reduce(gradient.clone()))


@wrong("all_reduce_sum", "PyTorch's own version")
class SumFromTheLibrary(Sum):
    forward = staticmethod(lambda ctx, x: differentiable.all_reduce(x))


@right("sync_batch_norm")
class NormInOneCall(nn.BatchNorm1d):
    add_up = staticmethod(Sum.apply)

    def statistics(self, x):
        sums = torch.stack([torch.ones_like(x).sum(0), x.sum(0), x.square().sum(0)])
        count, total, squares = self.add_up(sums)
        return count.detach(), total / count, squares / count - (total / count) ** 2

    def remember(self, count, mean, variance):
        self.running_mean += self.momentum * (mean.detach() - self.running_mean)
        self.running_var.lerp_(variance.detach() * count / (count - 1), self.momentum)

    def forward(self, x):
        return self.in_training(x) if self.training else super().forward(x)

    def in_training(self, x):
        count, mean, variance = self.statistics(x)
        self.remember(count, mean, variance)
        return self.weight * (x - mean) * torch.rsqrt(variance + self.eps) + self.bias


@right("sync_batch_norm")
class NormFromEachRanksStatistics(NormInOneCall):
    def statistics(self, x):
        own = torch.stack([torch.ones_like(x).sum(0), x.mean(0), x.var(0, correction=0)])
        counts, means, variances = Gather.apply(own[None]).unbind(1)
        shares = (counts / counts.sum(0)).detach()
        mean = (shares * means).sum(0)
        return counts.sum(0).detach(), mean, (shares * (variances + (means - mean) ** 2)).sum(0)


@wrong("sync_batch_norm", "the gradient of `x` isn't")
class NormWithoutAWayBack(NormInOneCall):
    add_up = staticmethod(SumWithoutAWayBack.apply)


@wrong("sync_batch_norm", "a rank's rows by themselves")
class NormAlone(NormInOneCall):
    add_up = staticmethod(lambda sums: sums)


@wrong("sync_batch_norm", "weighs every rank alike")
class NormFromMeans(NormInOneCall):
    add_up = staticmethod(lambda sums: Sum.apply(sums / sums[0]))


@wrong("sync_batch_norm", "`running_var` is wrong")
class NormWithABiasedBuffer(NormInOneCall):
    def remember(self, count, mean, variance):
        super().remember(count, mean, variance * (count - 1) / count)


@wrong("sync_batch_norm", "part of autograd's graph")
class NormThatKeepsTheGraph(NormInOneCall):
    def remember(self, count, mean, variance):
        self.running_mean = self.running_mean.lerp(mean, self.momentum)


@wrong("sync_batch_norm", "doesn't use the running statistics")
class NormThatAlwaysTrains(NormInOneCall):
    forward = NormInOneCall.in_training


@wrong("sync_batch_norm", "a rank's rows by themselves")
class NormThatTakesNoGradForEval(NormInOneCall):
    def forward(self, x):
        return super().forward(x) if torch.is_grad_enabled() else nn.BatchNorm1d.forward(self, x)


@wrong("sync_batch_norm", "sends its rows")
class NormThatSendsRows(NormInOneCall):
    def statistics(self, x):
        return super().statistics(Sum.apply(x))


@wrong("sync_batch_norm", "PyTorch's own version")
class NormFromTheLibrary(nn.BatchNorm1d):
    def forward(self, x):
        return nn.SyncBatchNorm.convert_sync_batchnorm(self)(x)


@right("all_gather_rows")
class Gather(Function):
    forward = staticmethod(lambda ctx, x: torch.cat(gathered(x)))
    backward = staticmethod(lambda ctx, gradient: my_rows(summed(gradient)))


@right("all_gather_rows")
class GatherAndScatter(Gather):
    @staticmethod
    def backward(ctx, gradient):
        pieces = list(gradient.chunk(dist.get_world_size()))
        dist.reduce_scatter(piece := torch.empty_like(pieces[0]), pieces)
        return piece


@wrong("all_gather_rows", "this rank's loss alone")
class GatherAndSlice(Gather):
    backward = staticmethod(lambda ctx, gradient: my_rows(gradient))


@wrong("all_gather_rows", "averages the ranks' gradients")
class GatherAndAverage(Gather):
    backward = staticmethod(lambda ctx, gradient: my_rows(summed(gradient)) / dist.get_world_size())


@wrong("all_gather_rows", "another rank's rows")
class GatherAndTakeTheFirst(Gather):
    backward = staticmethod(lambda ctx, gradient: summed(gradient).chunk(dist.get_world_size())[0])


@wrong("all_gather_rows", "gradient of the wrong shape")
class GatherAndKeepAll(Gather):
    backward = staticmethod(lambda ctx, gradient: summed(gradient))


@wrong("all_gather_rows", "the gradient of `x` is wrong")
class GatherAndSliceFirst(Gather):
    backward = staticmethod(lambda ctx, gradient: summed(my_rows(gradient)))


@wrong("all_gather_rows", "PyTorch's own version")
class GatherFromTheLibrary(Gather):
    forward = staticmethod(lambda ctx, x: torch.cat(differentiable.all_gather(x)))


def steps(model, optimizer, batches, criterion):
    for done, (inputs, targets) in enumerate(batches, start=1):
        criterion(model(inputs), targets).backward()
        optimizer.step()
        yield done
        optimizer.zero_grad()


def average(model, divide=True):
    total = summed(parameters_to_vector(model.parameters()).detach())
    vector_to_parameters(total / (dist.get_world_size() if divide else 1), model.parameters())


@right("local_sgd")
def by_periods(model, optimizer, batches, criterion, period):
    for start in range(0, len(batches), period):
        list(steps(model, optimizer, batches[start : start + period], criterion))
        average(model)


@right("local_sgd")
def by_changes(model, optimizer, batches, criterion, period):
    shared = parameters_to_vector(model.parameters()).detach()
    for done in steps(model, optimizer, batches, criterion):
        if done % period == 0 or done == len(batches):
            change = parameters_to_vector(model.parameters()).detach() - shared
            shared += summed(change / dist.get_world_size())
            vector_to_parameters(shared.clone(), model.parameters())


@wrong("local_sgd", "doesn't average after the last step")
def without_the_last(model, optimizer, batches, criterion, period):
    for done in steps(model, optimizer, batches, criterion):
        if done % period == 0:
            average(model)


@wrong("local_sgd", "comes after one step")
def counting_from_zero(model, optimizer, batches, criterion, period):
    for done in steps(model, optimizer, batches, criterion):
        if (done - 1) % period == 0 or done == len(batches):
            average(model)


@wrong("local_sgd", "doesn't divide")
def undivided(model, optimizer, batches, criterion, period):
    for done in steps(model, optimizer, batches, criterion):
        if done % period == 0 or done == len(batches):
            average(model, divide=False)


@wrong("local_sgd", "more than one call for an averaging")
def with_the_last_twice(model, optimizer, batches, criterion, period):
    without_the_last(model, optimizer, batches, criterion, period)
    average(model)


@wrong("local_sgd", "never averaged")
def not_written_back(model, optimizer, batches, criterion, period):
    for _ in steps(model, optimizer, batches, criterion):
        summed(parameters_to_vector(model.parameters()).detach())


@wrong("local_sgd", "PyTorch's own version")
def with_the_librarys_averager(model, optimizer, batches, criterion, period):
    averager = PeriodicModelAverager(max(period, 2))
    for _ in steps(model, optimizer, batches, criterion):
        averager.average_parameters(model.parameters())


def until(agreed, step, count, restore=True):
    noted = torch.zeros(1)
    previous = signal.signal(signal.SIGTERM, lambda *_: noted.fill_(1))
    done = next((number + 1 for number in range(count) if step(number) or agreed(noted)), count)
    signal.signal(signal.SIGTERM, previous if restore else signal.SIG_DFL)
    return done


@right("run_until_sigterm")
def by_a_sum(step, count):
    return until(summed, step, count)


@right("run_until_sigterm")
def by_gathering(step, count):
    return until(lambda noted: any(gathered(noted)), step, count)


@right("run_until_sigterm")
def voting_before_each_step(step, count):
    noted, done = torch.zeros(1), 0
    previous = signal.signal(signal.SIGTERM, lambda *_: noted.fill_(1))
    while not summed(noted) and done < count:
        step(done)
        done += 1
    signal.signal(signal.SIGTERM, previous)
    return done


@wrong("run_until_sigterm", "don't stop together")
def on_its_own_note(step, count):
    return until(bool, step, count)


@wrong("run_until_sigterm", "don't stop together")
def on_its_own_note_too(step, count):
    return until(lambda noted: summed(noted) or noted, step, count)


@wrong("run_until_sigterm", "don't stop together")
def reducing_the_note_itself(step, count):
    return until(lambda noted: dist.all_reduce(noted) or noted, step, count)


@wrong("run_until_sigterm", "SIGTERM ends the process")
def without_a_handler(step, count):
    return len([step(number) for number in range(count)])


@wrong("run_until_sigterm", "goes on after the signal")
def when_all_have_it(step, count):
    return until(lambda noted: all(gathered(noted)), step, count)


@wrong("run_until_sigterm", "number of completed steps")
def returning_the_last_step(step, count):
    return until(summed, step, count) - 1


@wrong("run_until_sigterm", "previous handler")
def restoring_the_default(step, count):
    return until(summed, step, count, restore=False)


@wrong("run_until_sigterm", "more than one collective")
def with_a_barrier(step, count):
    return until(lambda noted: dist.barrier() or summed(noted), step, count)
