"""Tensors that are used before a wait, and collectives that cut the autograd graph."""

import gc
import time
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as functional

from ddplab import launch
from tests.analysis.findings.training import findings_of, lines_of, network, step, wrapped
from tests.instrument.dry_runs import dry_run, join
from tests.programs import run_case


def test_gradients_that_are_never_waited_for():
    (finding,) = [f for f in findings_of(run_case("async_never_waited")) if f.level == "bug"]
    assert finding.kind == "used-before-wait"
    assert [row.site.line for row in finding.evidence] == [19, 20]


def test_reads_and_writes_under_any_name():
    def main():
        total, parts = torch.ones(3), [torch.zeros(2), torch.zeros(2)]
        handle = dist.all_reduce(total, async_op=True)
        first = total[0]
        (dist.recv if dist.get_rank() else dist.send)(torch.ones(1), 1 - dist.get_rank())
        first.item()
        handle.wait()
        handle = dist.all_gather(parts, torch.ones(2), async_op=True)
        torch.cat(parts)
        handle.wait()
        model = nn.Linear(3, 1, bias=False)
        model(torch.randn(3)).backward()
        handle = dist.all_reduce(model.weight.grad.data, async_op=True)
        torch.optim.SGD(model.parameters()).step()
        handle.wait()

    found = findings_of(launch(main))
    assert {(finding.kind, finding.level) for finding in found} == {("used-before-wait", "bug")}
    assert [lines_of(finding)[1] for finding in found] == [
        "first.item()",
        "torch.cat(parts)",
        "torch.optim.SGD(model.parameters()).step()",
    ]


def test_transfers_and_a_wait_for_the_last_handle_only():
    def main():
        message = torch.ones(2)
        if dist.get_rank() == 0:
            handle = dist.isend(message, 1)
            message.zero_()
        else:
            handle = dist.irecv(message, 0)
            print(message)
        handle.wait()
        tensors = [torch.ones(1), torch.ones(1)]
        handles = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
        handles[-1].wait()
        tensors[0] += 1
        handles[0].wait()

    sent, received, last_only = findings_of(launch(main))
    assert (sent.level, sent.ranks) == ("bug", (0,)) and "changed it" in sent.cause
    assert (received.level, lines_of(received)[1]) == ("bug", "print(message)")
    assert (last_only.kind, last_only.level) == ("used-before-wait", "caution")


def every_way_to_wait():
    rank, tensor = dist.get_rank(), torch.ones(4)
    dist.all_reduce(tensor, async_op=True).get_future().then(lambda _: tensor.div_(2)).wait()
    handle = dist.all_reduce(tensor, async_op=True)
    while not handle.is_completed():
        time.sleep(0.001)
    tensor += 1
    dist.all_reduce(tensor, async_op=True)
    dist.barrier()
    tensor += functional.all_reduce(tensor, "sum", dist.group.WORLD)

    handle = dist.all_reduce(tensor, async_op=True)  # none of these reads a value
    halves, other = tensor.view(2, 2).unbind(), torch.zeros_like(tensor).to(tensor)
    other += tensor.new_ones(tensor.shape) * len(tensor) + tensor.detach().numel()
    assert tensor.grad is None and tensor.contiguous() is tensor and {tensor: 1}
    handle.wait()
    assert {type(each) for each in (tensor, *halves, other)} == {torch.Tensor}

    flat, parts, shard = torch.ones(4), torch.zeros(8), torch.zeros(2)
    handles = [dist.all_reduce(flat[:2], async_op=True)]
    flat[2:] += 1
    handles += [dist.all_gather_single(parts, tensor, async_op=True)]
    handles += [dist.reduce_scatter_single(shard, tensor, async_op=True)]
    handles += [dist.broadcast(other, 0, async_op=True)]
    total = tensor.sum() + (other.sum() if rank == 0 else 0)  # inputs may be read
    operations = [dist.P2POp(dist.isend, total, 1 - rank)]
    operations += [dist.P2POp(dist.irecv, theirs := torch.zeros(()), 1 - rank)]
    for handle in handles + dist.batch_isend_irecv(operations):
        handle.wait()

    parameter = nn.Parameter(torch.ones(2))
    with torch.no_grad():
        dist.broadcast(parameter, 0, async_op=True).wait()
    assert type(parameter) is nn.Parameter

    def average(state, bucket):
        future = dist.all_reduce(bucket.buffer().div_(2), async_op=True).get_future()
        return future.then(lambda done: done.value()[0] * 1)

    model, optimizer = wrapped()
    model.register_comm_hook(None, average)
    step(model, optimizer, torch.randn(4, 3) + rank)
    return [each.tolist() for each in (tensor, flat, parts, shard, theirs)]


def test_every_way_to_wait_is_accepted_and_changes_nothing():
    run = launch(every_way_to_wait)
    assert findings_of(run) == []
    assert run.results[0][:4] == run.results[1][:4]
    assert run.results[0][:2] == [[36.0] * 4, [2.0] * 4]
    assert any("asynchronous calls" in text for text in run.checked)


def test_gathered_keys_carry_no_gradient():
    (finding,) = findings_of(run_case("gather_no_grad"))
    assert (finding.kind, finding.level) == ("collective-in-graph", "caution")
    assert [row.site.line for row in finding.evidence] == [25, 26]


def test_backward_through_a_sum_and_around_a_gather_that_comes_first():
    def main():
        torch.manual_seed(dist.get_rank())
        model, optimizer = wrapped()
        for _ in range(2):
            optimizer.zero_grad()
            keys, parts = model.module(torch.randn(4, 3)), [torch.empty(4, 1), torch.empty(4, 1)]
            dist.all_gather(parts, keys)
            mean = (model(torch.randn(4, 3)) @ torch.cat(parts).T).mean()
            dist.all_reduce(mean)
            mean.square().backward()
            optimizer.step()

    around, through = findings_of(launch(main))
    assert "around it" in around.cause and "all_gather" in lines_of(around)[0]
    assert "through it" in through.cause and lines_of(through)[0] == "dist.all_reduce(mean)"


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx, own):
        parts = [torch.empty_like(own) for _ in range(2)]
        dist.all_gather(parts, own)
        return torch.stack(parts)

    @staticmethod
    def backward(ctx, gradient):
        dist.all_reduce(gradient := gradient.contiguous())
        return gradient[dist.get_rank()]


def test_differentiable_collectives_and_logging_are_right_and_no_tensor_is_kept():
    def main():
        torch.manual_seed(dist.get_rank())
        model, optimizer = wrapped()
        for number in range(4):
            optimizer.zero_grad()
            inputs = torch.randn(4, 3)
            outputs = model(inputs)
            dist.all_gather([torch.empty(4, 1), torch.empty(4, 1)], outputs.detach())
            loss = Gather.apply(outputs).sum()
            loss = loss + functional.all_reduce(outputs.sum(), "sum", dist.group.WORLD)
            dist.all_reduce(loss.clone())
            dist.all_gather([torch.empty(4, 1), torch.empty(4, 1)], outputs)
            loss.backward()
            optimizer.step()
            dist.all_reduce(loss)
            dist.all_gather([torch.empty(4, 1), torch.empty(4, 1)], outputs)
            if number == 1:  # an evaluation that forgets no_grad
                dist.all_gather([torch.empty(4, 1), torch.empty(4, 1)], model.module(inputs))
        spare = network()(inputs)
        kept = weakref.ref(spare)
        dist.all_gather([torch.empty(4, 1), torch.empty(4, 1)], spare)
        del spare
        for _ in range(200):  # gloo's thread lets go of a call a moment after it is over
            dist.barrier(), gc.collect(0)
            if all_agree(kept() is None):
                return True

    run = launch(main)
    assert (findings_of(run), run.results) == ([], [True, True])


def all_agree(answer):
    dist.all_reduce(agreed := torch.tensor(int(answer)), dist.ReduceOp.MIN)
    return bool(agreed)


@pytest.mark.slow
def test_overlap_by_hand_under_compile_has_no_graph_break():
    def main():
        torch.manual_seed(0)
        model, handles = network(), []
        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(
                lambda p: handles.append(dist.all_reduce(p.grad, async_op=True))
            )
        compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
        optimizer = torch.optim.Adam(model.parameters(), foreach=True)
        torch.manual_seed(1 + dist.get_rank())
        for _ in range(3):
            optimizer.zero_grad()
            compiled(torch.randn(4, 3)).sum().backward()
            while handles:
                handles.pop().wait()
            optimizer.step()
        return model[0].weight.tolist()

    run = launch(main, timeout=180)
    assert findings_of(run) == [] and run.results[0] == run.results[1]


@pytest.mark.slow
def test_on_simulated_gpus_only_the_early_use_is_reported():
    def main():
        join()
        total = torch.ones(2, device="cuda")
        handle = dist.all_reduce(total, async_op=True)
        assert total.is_cuda and total.cuda() is total
        handle.wait()
        dist.all_reduce(total, async_op=True)
        torch.cuda.synchronize()
        total += 1
        dist.all_reduce(total, async_op=True)
        dist.all_reduce(torch.ones(1, device="cuda"))
        total += 1
        handle = dist.all_reduce(total, async_op=True)
        total.cpu()
        handle.wait()

    (finding,) = findings_of(dry_run(main))
    assert (finding.level, lines_of(finding)[1]) == ("bug", "total.cpu()")
