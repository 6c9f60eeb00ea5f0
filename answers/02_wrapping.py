import copy
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from ddpgrade.kit.answers import right, wrong


def local_rank():
    return int(os.environ["LOCAL_RANK"])


def made_current(device):
    torch.cuda.set_device(device)
    return device


@right("pick_device")
def device_by_remainder():
    return made_current(torch.device(f"cuda:{dist.get_rank() % torch.cuda.device_count()}"))


@right("pick_device")
def device_from_a_bare_index():
    torch.cuda.set_device(local_rank())
    return torch.device(torch.cuda.current_device())


@right("pick_device")
def device_if_there_is_one():
    if not torch.cuda.is_available():
        return torch.device("cpu")
    return made_current(torch.device("cuda", dist.get_node_local_rank()))


@right("pick_device")
def device_of_any_accelerator():
    torch.accelerator.set_device_index(local_rank())
    return torch.device(torch.accelerator.current_accelerator().type, local_rank())


@wrong("pick_device", "by the global rank")
def device_by_rank():
    return made_current(torch.device("cuda", dist.get_rank()))


@wrong("pick_device", "by the global rank")
def device_returned_by_rank():
    torch.cuda.set_device(dist.get_rank() % torch.cuda.device_count())
    return torch.device("cuda", dist.get_rank())


@wrong("pick_device", "every rank takes GPU 0")
def device_zero():
    return made_current(torch.device("cuda:0"))


@wrong("pick_device", "never makes it current")
def device_only_named():
    return torch.device("cuda", local_rank())


@wrong("pick_device", "set_device a device with no index")
def device_set_without_index():
    return made_current(torch.device("cuda"))


@wrong("pick_device", "the device has no index")
def device_returned_without_index():
    torch.cuda.set_device(local_rank())
    return torch.device("cuda")


@wrong("pick_device", "share a GPU")
def device_for_two_gpus_only():
    return made_current(torch.device("cuda", dist.get_rank() % 2))


@wrong("pick_device", "can't read that as a device")
def device_from_a_string():
    return made_current(torch.device("cuda", os.environ["LOCAL_RANK"]))


@wrong("pick_device", "must return a torch.device")
def device_as_int():
    return made_current(local_rank())


@wrong("pick_device", "returns another")
def device_other_than_the_current():
    torch.cuda.set_device(0)
    return torch.device("cuda", local_rank())


@right("wrap_model")
def wrap_without_device_ids(model, device):
    return DDP(model.to(device))


@right("wrap_model")
def wrap_by_index(model, device):
    if device.type == "cpu":
        return DDP(model)
    model.cuda(device.index)
    return DDP(model, device_ids=[device.index], output_device=device.index)


@right("wrap_model")
def wrap_by_availability(model, device):
    return DDP(model.to(device), device_ids=[local_rank()] if torch.cuda.is_available() else None)


@wrong("wrap_model", "before moving it")
def wrap_then_move(model, device):
    return DDP(model).to(device)


@wrong("wrap_model", "never moved")
def wrap_only(model, device):
    return DDP(model)


@wrong("wrap_model", "still on the CPU")
def wrap_trusting_device_ids_to_move(model, device):
    return DDP(model, device_ids=[device] if device.type == "cuda" else None)


@wrong("wrap_model", "The CPU takes no device_ids")
def wrap_always_with_device_ids(model, device):
    return DDP(model.to(device), device_ids=[device])


@wrong("wrap_model", "another GPU than")
def wrap_with_the_global_rank(model, device):
    return DDP(model.to(device), device_ids=[dist.get_rank()] if device.type == "cuda" else None)


@wrong("wrap_model", "a list of one device")
def wrap_with_a_bare_device(model, device):
    return DDP(model.to(device), device_ids=device if device.type == "cuda" else None)


@wrong("wrap_model", "asks for a GPU")
def wrap_on_cuda_always(model, device):
    return DDP(model.cuda())


@wrong("wrap_model", "DataParallel is not DDP")
def wrap_in_data_parallel(model, device):
    return nn.DataParallel(model.to(device))


@wrong("wrap_model", "must return the DDP wrapper")
def wrap_and_drop_the_wrapper(model, device):
    DDP(model.to(device))
    return model


@wrong("wrap_model", "don't start equal")
def wrap_without_the_broadcast(model, device):
    return DDP(model.to(device), init_sync=False)


@wrong("wrap_model", "doesn't hold the model")
def wrap_a_copy(model, device):
    return DDP(copy.deepcopy(model).to(device))


@wrong("wrap_model", "or another dtype")
def wrap_in_float32(model, device):
    return DDP(model.to(device, torch.float32))


@wrong("wrap_model", "the gradients that it should")
def wrap_for_evaluation(model, device):
    return DDP(model.to(device).eval())


@wrong("wrap_model", "doesn't average")
def wrap_in_a_group_of_one(model, device):
    DDP(model.to(device))
    return DDP(model, process_group=dist.new_subgroups(1)[0])


def grads(model):
    return [p.grad for p in model.parameters() if p.requires_grad]


@right("average_gradients")
def average_with_avg(model):
    for grad in grads(model):
        dist.all_reduce(grad, op=dist.ReduceOp.AVG)


@right("average_gradients")
def average_in_one_collective(model):
    trained = [p for p in model.parameters() if p.requires_grad]
    flat = torch.cat([p.grad.flatten() for p in trained]) / dist.get_world_size()
    dist.all_reduce(flat)
    for p, piece in zip(trained, flat.split([p.numel() for p in trained]), strict=True):
        p.grad = piece.view_as(p)
    return model


def started(model):
    return [dist.all_reduce(grad, op=dist.ReduceOp.AVG, async_op=True) for grad in grads(model)]


@right("average_gradients")
def average_all_at_once(model):
    for work in started(model):
        work.wait()


@right("average_gradients")
def average_through_futures(model):
    torch.futures.wait_all([work.get_future() for work in started(model)])


@right("average_gradients")
def average_before_a_barrier(model):
    started(model)
    dist.barrier()


@right("average_gradients")
def average_by_gathering(model):
    for grad in grads(model):
        copies = [torch.empty_like(grad) for _ in range(dist.get_world_size())]
        dist.all_gather(copies, grad)
        grad.copy_(sum(copies) / len(copies))


@wrong("average_gradients", "summed, not averaged")
def average_into_a_new_tensor(model):
    for grad in grads(model):
        dist.all_reduce(grad)
        grad = grad / dist.get_world_size()


@wrong("average_gradients", "uses None as a tensor")
def average_frozen_too(model):
    for p in model.parameters():
        dist.all_reduce(p.grad, op=dist.ReduceOp.AVG)


@wrong("average_gradients", "never calls wait()")
def average_without_waiting(model):
    started(model)


@wrong("average_gradients", "before wait() has returned")
def average_dividing_before_the_wait(model):
    for grad in grads(model):
        work = dist.all_reduce(grad, async_op=True)
        grad /= dist.get_world_size()
        work.wait()


@wrong("average_gradients", "lose precision")
def average_in_float32(model):
    for grad in grads(model):
        grad.copy_(reduced(grad.float(), dist.ReduceOp.AVG))


@wrong("average_gradients", "Wrong: 1.weight.")
def average_summing_a_shared_weight_twice(model):
    for _, p in model.named_parameters(remove_duplicate=False):
        if p.requires_grad:
            dist.all_reduce(p.grad)
    for grad in grads(model):
        grad /= dist.get_world_size()


@wrong("average_gradients", "layer 0 is frozen")
def average_until_a_frozen_one(model):
    for p in model.parameters():
        if p.grad is None:
            break
        dist.all_reduce(p.grad, op=dist.ReduceOp.AVG)


@wrong("average_gradients", "requires_grad is not what it was")
def average_and_thaw(model):
    average_with_avg(model)
    model.requires_grad_()


@wrong("average_gradients", "running_mean is not what it was")
def average_and_broadcast_buffers(model):
    average_with_avg(model)
    for buffer in model.buffers():
        dist.broadcast(buffer, src=0)


@wrong("average_gradients", "keeps its own")
def average_a_copy(model):
    for grad in grads(model):
        dist.all_reduce(grad / dist.get_world_size())


@wrong("average_gradients", "changes the model")
def average_by_summing_weights(model):
    for p in model.parameters():
        dist.all_reduce(p.data)


@wrong("average_gradients", "replace the others")
def average_by_broadcast(model):
    for grad in grads(model):
        dist.broadcast(grad, src=0)


@wrong("average_gradients", "not on the mean")
def average_of_two(model):
    for grad in grads(model):
        dist.all_reduce(grad)
        grad /= 2


@wrong("average_gradients", "only some of the gradients")
def average_the_first(model):
    dist.all_reduce(grads(model)[0], op=dist.ReduceOp.AVG)


@wrong("average_gradients", "different gradients")
def average_without_talking(model):
    for grad in grads(model):
        grad /= dist.get_world_size()


@right("plain_state_dict")
def state_by_unwrapping(model):
    while isinstance(model, DDP):
        model = model.module
    return model.state_dict()


@right("plain_state_dict")
def state_by_renaming(model):
    prefix = "module." if type(model) is DDP else ""
    return {key.removeprefix(prefix): value.clone() for key, value in model.state_dict().items()}


@wrong("plain_state_dict", "still have the wrapper's prefix")
def state_as_it_is(model):
    return model.state_dict()


@wrong("plain_state_dict", "isn't wrapped")
def state_always_unwrapped(model):
    return model.module.state_dict()


@wrong("plain_state_dict", "removes more than")
def state_by_replace(model):
    return {key.replace("module.", ""): value for key, value in model.state_dict().items()}


@wrong("plain_state_dict", "takes a plain model for a wrapper")
def state_by_attribute(model):
    return getattr(model, "module", model).state_dict()


@wrong("plain_state_dict", "buffers are missing")
def state_of_parameters(model):
    return dict((model.module if isinstance(model, DDP) else model).named_parameters())


@wrong("plain_state_dict", "only layer is called module")
def state_by_common_prefix(model):
    state = model.state_dict()
    prefix = "module." if all(key.startswith("module.") for key in state) else ""
    return {key.removeprefix(prefix): value for key, value in state.items()}


@wrong("plain_state_dict", "a weight that two layers share")
def state_of_parameters_and_buffers(model):
    model = model.module if isinstance(model, DDP) else model
    return dict(model.named_parameters()) | dict(model.named_buffers())


@wrong("plain_state_dict", "not the values")
def state_in_float32(model):
    state = state_by_unwrapping(model)
    return {key: t.float() if t.is_floating_point() else t for key, t in state.items()}


@wrong("plain_state_dict", "On rank 2, given a wrapped model, it returned None")
def state_on_rank_zero(model):
    return state_by_unwrapping(model) if dist.get_rank() == 0 else None


@wrong("plain_state_dict", "must return a state dict")
def state_is_the_model(model):
    return model.module if isinstance(model, DDP) else model


@wrong("plain_state_dict", "can't call it alone")
def state_after_a_barrier(model):
    dist.barrier()
    return state_by_unwrapping(model)


def reduced(tensor, op=dist.ReduceOp.SUM):
    result = tensor.detach().clone()
    dist.all_reduce(result, op=op)
    return result


def extremes(tensor):
    return reduced(tensor, dist.ReduceOp.MIN), reduced(tensor, dist.ReduceOp.MAX)


def from_rank_0(tensor):
    dist.broadcast(tensor, src=0)
    return tensor


@right("unequal_tensors")
def unequal_by_extremes(model):
    return [
        name
        for name, tensor in reversed(model.state_dict().items())
        if not torch.equal(*extremes(tensor))
    ]


@right("unequal_tensors")
def unequal_by_vote(model):
    state = model.state_dict()
    votes = reduced(torch.tensor([(t != from_rank_0(t.clone())).sum() for t in state.values()]))
    return [name for name, count in zip(state, votes, strict=True) if count]


@right("unequal_tensors")
def unequal_by_objects(model):
    states = [None] * dist.get_world_size()
    dist.all_gather_object(states, model.state_dict())
    return sorted({n for state in states for n in state if not state[n].equal(states[0][n])})


@wrong("unequal_tensors", "misses a buffer")
def unequal_parameters(model):
    return [name for name, p in model.named_parameters() if not torch.equal(*extremes(p))]


@wrong("unequal_tensors", "a weight that two layers share")
def unequal_once_for_each_tensor(model):
    named = [*model.named_buffers(), *model.named_parameters()]
    return [n for n, t in named if n in model.state_dict() and not torch.equal(*extremes(t))]


@wrong("unequal_tensors", "isn't in the state dict")
def unequal_with_every_buffer(model):
    named = model.state_dict() | dict(model.named_buffers())
    return [name for name, tensor in named.items() if not torch.equal(*extremes(tensor))]


@wrong("unequal_tensors", "difference in a float64")
def unequal_as_float32(model):
    return [n for n, t in model.state_dict().items() if not torch.equal(*extremes(t.float()))]


@wrong("unequal_tensors", "difference in an int64")
def unequal_as_float64(model):
    return [n for n, t in model.state_dict().items() if not torch.equal(*extremes(t.double()))]


@wrong("unequal_tensors", "more than once")
def unequal_twice(model):
    return unequal_by_extremes(model) * 2


@wrong("unequal_tensors", "only some ranks")
def unequal_to_rank_0(model):
    return [n for n, t in model.state_dict().items() if not t.equal(from_rank_0(t.clone()))]


@wrong("unequal_tensors", "changes the model")
def unequal_after_overwriting(model):
    return [n for n, t in model.state_dict().items() if not t.clone().equal(from_rank_0(t))]


@wrong("unequal_tensors", "last bit")
def unequal_roughly(model):
    return [n for n, t in model.state_dict().items() if not torch.allclose(*extremes(t))]


@wrong("unequal_tensors", "another order")
def unequal_sums(model):
    state = model.state_dict()
    return [n for n, t in state.items() if not torch.equal(*extremes(t.double().sum()))]


@wrong("unequal_tensors", "tensors that are equal")
def unequal_to_the_sum(model):
    return [n for n, t in model.state_dict().items() if not t.equal(reduced(t))]


@wrong("unequal_tensors", "Compare the copies themselves")
def unequal_to_the_mean(model):
    state, ranks = model.state_dict(), dist.get_world_size()
    return [n for n, t in state.items() if (t != reduced(t) / ranks).any()]


@wrong("unequal_tensors", "integer buffer as floats")
def unequal_to_the_mean_in_place(model):
    state, ranks = model.state_dict(), dist.get_world_size()
    return [n for n, t in state.items() if not t.equal(reduced(t).div_(ranks))]


@wrong("unequal_tensors", "Compare the copies themselves")
def unequal_to_the_average(model):
    return [n for n, t in model.state_dict().items() if not t.equal(reduced(t, dist.ReduceOp.AVG))]


@wrong("unequal_tensors", "one tensor repeated in the list")
def unequal_in_one_repeated_tensor(model):
    names = []
    for name, tensor in model.state_dict().items():
        copies = [torch.empty_like(tensor)] * dist.get_world_size()
        dist.all_gather(copies, tensor)
        if not all(other.equal(copies[0]) for other in copies):
            names.append(name)
    return names


@wrong("unequal_tensors", "a list of names")
def unequal_as_bool(model):
    return bool(unequal_by_extremes(model))
