import copy
import math

import torch
import torch.distributed as dist
from torch import load
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, DistributedSampler, Subset

from ddpgrade.kit.answers import right, wrong


def summed(*values):
    totals = torch.tensor(values, dtype=torch.float64)
    dist.all_reduce(totals)
    return totals.tolist()


def objects(value):
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, value)
    return everyone


def tensors(value):
    everyone = [torch.empty_like(value) for _ in range(dist.get_world_size())]
    dist.all_gather(everyone, value)
    return everyone


def strided(dataset):
    return range(dist.get_rank(), len(dataset), dist.get_world_size())


def padded(dataset, **options):
    return DistributedSampler(dataset, shuffle=False, **options)


@right("drop_padding")
def cut_to_the_unpadded_length(sampler):
    return list(sampler)[: len(strided(sampler.dataset))]


@right("drop_padding")
def last_ranks_drop_one(sampler):
    indices, extra = list(sampler), sampler.total_size - len(sampler.dataset)
    return indices[:-1] if sampler.rank >= sampler.num_replicas - extra else indices


@wrong("drop_padding", "it drops nothing")
def looks_for_repeats_in_its_own_shard(sampler):
    return list(dict.fromkeys(sampler))


@wrong("drop_padding", "places count from 0")
def counts_places_from_one(sampler):
    places = range(sampler.rank, len(sampler.dataset) + 1, sampler.num_replicas)
    return list(sampler)[: len(places)]


@wrong("drop_padding", "it drops a real sample")
def every_rank_drops_one(sampler):
    return list(sampler)[: len(sampler.dataset) // sampler.num_replicas]


@wrong("drop_padding", "some of the padding is left")
def only_the_last_rank_drops(sampler):
    is_padded = sampler.total_size > len(sampler.dataset)
    return list(sampler)[: -1 if is_padded and sampler.rank == sampler.num_replicas - 1 else None]


@wrong("drop_padding", "the original along with its repeat")
def drops_by_value(sampler):
    return [index for index in sampler if index >= sampler.total_size - len(sampler.dataset)]


@wrong("drop_padding", "aren't in this rank's shard")
def ignores_the_shuffle(sampler):
    return list(strided(sampler.dataset))


@wrong("drop_padding", "it must return a list")
def yields_indices(sampler):
    yield from cut_to_the_unpadded_length(sampler)


@wrong("drop_padding", "aren't in this rank's shard")
def returns_items(sampler):
    return [sampler.dataset[index] for index in cut_to_the_unpadded_length(sampler)]


@wrong("drop_padding", "shuffled, rank 0's sampler yields")
def forgets_the_epoch(sampler):
    fresh = DistributedSampler(sampler.dataset, shuffle=sampler.shuffle, seed=sampler.seed)
    return cut_to_the_unpadded_length(fresh)


@wrong("drop_padding", "aren't in the sampler's order")
def sorts_its_indices(sampler):
    return sorted(cut_to_the_unpadded_length(sampler))


def local_totals(model, dataset, batch_size, sampler, reduction="sum", mode=False, grad=False):
    model = copy.deepcopy(model).train(mode)
    loss, hits, count = 0.0, 0, 0
    with torch.set_grad_enabled(grad):
        for inputs, labels in DataLoader(dataset, batch_size, sampler=sampler):
            outputs = model(inputs)
            loss += cross_entropy(outputs, labels, reduction=reduction).item()
            hits += int((outputs.argmax(1) == labels).sum())
            count += len(labels)
    return loss, hits, count


def scores(*args, **options):
    loss, hits, count = summed(*local_totals(*args, **options))
    return loss / count, hits / count


@right("exact_scores")
def scores_of_blocks_with_a_copy(model, dataset, batch_size):
    block = torch.arange(len(dataset)).tensor_split(dist.get_world_size())[dist.get_rank()]
    return scores(model, dataset, batch_size, block)


@right("exact_scores")
@torch.inference_mode()
def scores_gathered_by_index(model, dataset, batch_size):
    mode, found = model.training, {}
    model.eval()
    for index in DistributedSampler(dataset):
        x, label = dataset[index]
        output = model(x)
        found[index] = (cross_entropy(output, label).item(), float(output.argmax() == label))
    model.train(mode)
    merged = {index: pair for part in objects(found) for index, pair in part.items()}
    return torch.tensor(list(merged.values())).mean(0).tolist()


@wrong("exact_scores", "the padding is counted")
def scores_with_padding(model, dataset, batch_size):
    return scores(model, dataset, batch_size, padded(dataset))


@wrong("exact_scores", "samples are left out")
def scores_with_drop_last(model, dataset, batch_size):
    return scores(model, dataset, batch_size, padded(dataset, drop_last=True))


@wrong("exact_scores", "the mean of the ranks' means")
def mean_of_rank_means(model, dataset, batch_size):
    loss, hits, count = local_totals(model, dataset, batch_size, strided(dataset))
    return tuple(total / dist.get_world_size() for total in summed(loss / count, hits / count))


@wrong("exact_scores", "the batches' means")
def sum_of_batch_means(model, dataset, batch_size):
    return scores(model, dataset, batch_size, strided(dataset), reduction="mean")


@wrong("exact_scores", "the ranks disagree")
def scores_of_its_own_shard(model, dataset, batch_size):
    loss, hits, count = local_totals(model, dataset, batch_size, strided(dataset))
    return loss / count, hits / count


@wrong("exact_scores", "runs in training mode")
def scores_with_dropout(model, dataset, batch_size):
    return scores(model, dataset, batch_size, strided(dataset), mode=True)


@wrong("exact_scores", "with gradients on")
def scores_with_a_graph(model, dataset, batch_size):
    return scores(model, dataset, batch_size, strided(dataset), grad=True)


@wrong("exact_scores", "more than its share")
def scores_everything_everywhere(model, dataset, batch_size):
    return scores(model, dataset, batch_size, range(len(dataset)))


@wrong("exact_scores", "a batch is too large")
def scores_its_shard_at_once(model, dataset, batch_size):
    return scores(model, dataset, len(dataset), strided(dataset))


@wrong("exact_scores", "arrived in eval mode")
def always_back_to_training(model, dataset, batch_size):
    return scores(model.train(), dataset, batch_size, strided(dataset))


@wrong("exact_scores", "fewer samples than ranks")
def empty_rank_leaves(model, dataset, batch_size):
    if not strided(dataset):
        return 0.0, 0.0
    return scores(model, dataset, batch_size, strided(dataset))


@wrong("exact_scores", "batch_size is 2")
def scores_four_at_a_time(model, dataset, batch_size):
    return scores(model, dataset, 4, strided(dataset))


@wrong("exact_scores", "on the wrong accuracy")
def scores_the_misses(model, dataset, batch_size):
    loss, accuracy = scores(model, dataset, batch_size, strided(dataset))
    return loss, 1 - accuracy


def lengths_of(rows):
    return [int(length) for length in tensors(torch.tensor(len(rows)))]


def padded_pieces(rows, dtype=None):
    lengths = lengths_of(rows)
    filler = torch.zeros(max(lengths) - len(rows), *rows.shape[1:], dtype=dtype or rows.dtype)
    return tensors(torch.cat([rows, filler])), lengths


@right("gather_rows")
def each_rank_broadcasts(rows):
    pieces = [rows.new_empty(length, *rows.shape[1:]) for length in lengths_of(rows)]
    pieces[dist.get_rank()] = rows
    for source, piece in enumerate(pieces):
        dist.broadcast(piece, source)
    return torch.cat(pieces)


@right("gather_rows")
def sum_of_disjoint_slices(rows):
    lengths = lengths_of(rows)
    joined = rows.new_zeros(sum(lengths), *rows.shape[1:])
    start = sum(lengths[: dist.get_rank()])
    joined[start : start + len(rows)] = rows
    dist.all_reduce(joined)
    return joined


@wrong("gather_rows", "calls don't match")
def gathers_as_they_are(rows):
    return torch.cat(tensors(rows))


@wrong("gather_rows", "own size is not enough")
def makes_room_for_each_length(rows):
    pieces = [rows.new_empty(length, *rows.shape[1:]) for length in lengths_of(rows)]
    dist.all_gather(pieces, rows)
    return torch.cat(pieces)


@wrong("gather_rows", "the padding is still there")
def never_trims(rows):
    return torch.cat(padded_pieces(rows)[0])


@wrong("gather_rows", "takes real rows for padding")
def trims_zeros(rows):
    joined = never_trims(rows)
    return joined[[bool(row.any()) for row in joined]]


@wrong("gather_rows", "the dtype has changed")
def pads_with_floats(rows):
    pieces, lengths = padded_pieces(rows, torch.float32)
    return torch.cat([piece[:length] for piece, length in zip(pieces, lengths, strict=True)])


@wrong("gather_rows", "it pickles the rows")
def gathers_objects(rows):
    return torch.cat(objects(rows))


@wrong("gather_rows", "when a rank has no rows")
def pads_with_its_first_row(rows):
    lengths = lengths_of(rows)
    pieces = tensors(torch.stack([*rows, *[rows[0]] * (max(lengths) - len(rows))]))
    return torch.cat([piece[:length] for piece, length in zip(pieces, lengths, strict=True)])


@wrong("gather_rows", "keeps padding and cuts off real rows")
def trims_only_the_end(rows):
    pieces, lengths = padded_pieces(rows)
    return torch.cat(pieces)[: sum(lengths)]


@wrong("gather_rows", "Some real rows are all nan")
def trims_nans(rows):
    if not rows.is_floating_point():
        return each_rank_broadcasts(rows)
    filler = rows.new_full((max(lengths_of(rows)) - len(rows), *rows.shape[1:]), math.nan)
    joined = torch.cat(tensors(torch.cat([rows, filler])))
    return joined[[not row.isnan().all() for row in joined]]


@wrong("gather_rows", "pass through another dtype")
def sends_doubles(rows):
    return each_rank_broadcasts(rows.double()).to(rows.dtype)


@wrong("gather_rows", "the dtype has changed")
def knows_only_floats_and_longs(rows):
    return each_rank_broadcasts(rows.float() if rows.is_floating_point() else rows.long())


@wrong("gather_rows", "out of order")
def joins_backwards(rows):
    return each_rank_broadcasts(rows).flip(0)


@wrong("gather_rows", "not the ones that belong there")
def sends_only_zeros(rows):
    return each_rank_broadcasts(torch.zeros_like(rows))


def outputs_of(model, dataset, batch_size, sampler, training=False):
    model.train(training)
    return torch.cat([model(x) for x, _ in DataLoader(dataset, batch_size, sampler=sampler)])


@right("predict_in_order")
@torch.no_grad()
def interleaves_and_cuts(model, dataset, batch_size):
    pieces = tensors(outputs_of(model, dataset, batch_size, padded(dataset)))
    return torch.stack(pieces, dim=1).flatten(0, 1)[: len(dataset)]


@right("predict_in_order")
def blocks_as_objects_with_gradients_on(model, dataset, batch_size):
    share = math.ceil(len(dataset) / dist.get_world_size())
    block = Subset(dataset, range(len(dataset))[dist.get_rank() * share :][:share])
    model.eval()
    batches = [model(x) for x, _ in DataLoader(block, batch_size)]
    return torch.cat([batch for part in objects(batches) for batch in part])


@right("predict_in_order")
def one_at_a_time_on_a_copy(model, dataset, batch_size):
    model = copy.deepcopy(model).eval()
    found = {index: model(dataset[index][0]).tolist() for index in strided(dataset)}
    merged = {index: row for part in objects(found) for index, row in part.items()}
    return torch.tensor([merged[index] for index in range(len(dataset))], dtype=torch.float64)


@wrong("predict_in_order", "the padding is still there")
def joins_padded_shards(model, dataset, batch_size):
    return torch.cat(tensors(outputs_of(model, dataset, batch_size, padded(dataset))))


@wrong("predict_in_order", "not in the dataset's order")
def joins_and_cuts(model, dataset, batch_size):
    return joins_padded_shards(model, dataset, batch_size)[: len(dataset)]


@wrong("predict_in_order", "runs in training mode")
def predicts_with_dropout(model, dataset, batch_size):
    pieces = tensors(outputs_of(model, dataset, batch_size, padded(dataset), training=True))
    return torch.stack(pieces, dim=1).flatten(0, 1)[: len(dataset)]


@wrong("predict_in_order", "more than its share")
def predicts_everything_everywhere(model, dataset, batch_size):
    return outputs_of(model, dataset, batch_size, range(len(dataset)))


@wrong("predict_in_order", "only to learn the output's shape")
def tries_one_sample_first(model, dataset, batch_size):
    model.eval()(dataset[0][0])
    return interleaves_and_cuts(model, dataset, batch_size)


@wrong("predict_in_order", "a batch is too large")
def predicts_its_shard_at_once(model, dataset, batch_size):
    return interleaves_and_cuts(model, dataset, len(dataset))


@wrong("predict_in_order", "fewer samples than ranks")
def cannot_join_no_batches(model, dataset, batch_size):
    pieces = objects(outputs_of(model, dataset, batch_size, strided(dataset)).detach())
    return pad_sequence(pieces).flatten(0, 1)[: len(dataset)]


@wrong("predict_in_order", "not the model's outputs")
def adds_repeats_to_originals(model, dataset, batch_size):
    outputs = outputs_of(model, dataset, batch_size, padded(dataset)).detach()
    result = torch.zeros(len(dataset), outputs.shape[1])
    result[list(padded(dataset))] = outputs
    dist.all_reduce(result)
    return result


@wrong("predict_in_order", "outputs are missing")
def keeps_its_own_outputs(model, dataset, batch_size):
    return outputs_of(model, dataset, batch_size, padded(dataset))


@wrong("predict_in_order", "the model's whole output")
def returns_classes(model, dataset, batch_size):
    return interleaves_and_cuts(model, dataset, batch_size).argmax(1)


def loaded(model, path, map_location, **options):
    model.load_state_dict(torch.load(path, map_location), **options)
    return model


@right("load_replica")
def moves_and_loads_in_place(model, path, device):
    return loaded(model.to(device).eval(), path, device)


@right("load_replica")
def maps_with_a_dict(model, path, device):
    return loaded(model, path, {"cuda:0": str(device)}).to(device).eval()


@right("load_replica")
def maps_with_a_function(model, path, device):
    return loaded(model, path, lambda storage, location: storage).to(device).eval()


@right("load_replica")
def adopts_the_loaded_tensors(model, path, device):
    return loaded(model, path, device, assign=True).eval()


@right("load_replica")
def imports_load_by_name(model, path, device):
    model.load_state_dict(load(path, device))
    return model.to(device).eval()


@wrong("load_replica", "put the tensors on cuda:0")
def loads_where_it_was_saved(model, path, device):
    return loaded(model, path, None).to(device).eval()


@wrong("load_replica", "put the tensors on cuda:0")
def imports_load_by_name_and_maps_nothing(model, path, device):
    model.load_state_dict(load(path))
    return model.to(device).eval()


@wrong("load_replica", "was given cpu")
def assumes_a_gpu(model, path, device):
    return loaded(model, path, "cuda").to(device).eval()


@wrong("load_replica", "not on the device")
def never_moves(model, path, device):
    return loaded(model, path, device).eval()


@wrong("load_replica", "in training mode")
def stays_in_training_mode(model, path, device):
    return loaded(model, path, device).to(device)


@wrong("load_replica", "wraps the model")
def wraps_for_evaluation(model, path, device):
    return DDP(moves_and_loads_in_place(model, path, device))


@wrong("load_replica", "doesn't have the file's values")
def only_rank_zero_loads(model, path, device):
    return (model if dist.get_rank() else loaded(model, path, device)).to(device).eval()


@wrong("load_replica", "must return the model")
def returns_the_report_of_keys(model, path, device):
    return model.to(device).eval().load_state_dict(torch.load(path, device))


@wrong("load_replica", "returned another module")
def loads_into_a_copy(model, path, device):
    return moves_and_loads_in_place(copy.deepcopy(model), path, device)


@wrong("load_replica", "running_mean' is not what was saved")
def loads_no_buffers(model, path, device):
    state = torch.load(path, "cpu")
    model.load_state_dict({name: state[name] for name, _ in model.named_parameters()}, strict=False)
    return model.to(device).eval()


@wrong("load_replica", "it communicates")
def waits_for_the_others(model, path, device):
    dist.barrier()
    return moves_and_loads_in_place(model, path, device)


@right("EarlyStopping")
class KeepsEveryLoss:
    def __init__(self, patience):
        self.patience, self.losses = patience, []

    def loss(self, loss_sum, count):
        sums, counts = zip(*objects((loss_sum, count)), strict=True)
        return sum(sums) / sum(counts)

    def waited(self):
        return len(self.losses) - 1 - self.losses.index(min(self.losses))

    def should_stop(self, loss_sum, count):
        self.losses.append(self.loss(loss_sum, count))
        return self.waited() >= self.patience


@right("EarlyStopping")
class RankZeroDecides(KeepsEveryLoss):
    def loss(self, loss_sum, count):
        totals = torch.tensor([loss_sum, count])
        dist.reduce(totals, dst=0)
        return (totals[0] / totals[1]).item() if dist.get_rank() == 0 else 0.0

    def should_stop(self, loss_sum, count):
        decision = [super().should_stop(loss_sum, count)]
        dist.broadcast_object_list(decision, src=0)
        return decision[0]


@wrong("EarlyStopping", "the ranks disagree")
class EachForItself(KeepsEveryLoss):
    def loss(self, loss_sum, count):
        return loss_sum / count


@wrong("EarlyStopping", "one rank's loss decides")
class AnyRankMayStop(EachForItself):
    def should_stop(self, loss_sum, count):
        return any(objects(super().should_stop(loss_sum, count)))


@wrong("EarlyStopping", "the mean of the ranks' means")
class AveragesMeans(KeepsEveryLoss):
    def loss(self, loss_sum, count):
        return summed(loss_sum / count)[0] / dist.get_world_size()


@wrong("EarlyStopping", "doesn't stop in time")
class WaitsOneMore(KeepsEveryLoss):
    def waited(self):
        return super().waited() - 1


@wrong("EarlyStopping", "a tie counts")
class TieImproves(KeepsEveryLoss):
    def waited(self):
        return self.losses[::-1].index(min(self.losses))


@wrong("EarlyStopping", "start the count afresh")
class NeverResets(KeepsEveryLoss):
    def waited(self):
        return sum(loss >= min(self.losses[:i]) for i, loss in enumerate(self.losses) if i)


@wrong("EarlyStopping", "the epoch before")
class ComparesWithTheLast(KeepsEveryLoss):
    def waited(self):
        count = 0
        for before, after in zip(self.losses, self.losses[1:], strict=False):
            count = 0 if after < before else count + 1
        return count


@wrong("EarlyStopping", "must return a bool")
class ReturnsATensor(KeepsEveryLoss):
    def waited(self):
        return torch.tensor(super().waited())


class KeepsTheBest(KeepsEveryLoss):
    best, since = math.inf, 0

    def improves(self, loss):
        return loss < self.best

    def waited(self):
        loss = self.losses[-1]
        self.best, self.since = (loss, 0) if self.improves(loss) else (self.best, self.since + 1)
        return self.since


@wrong("EarlyStopping", "a small improvement doesn't count")
class NeedsAHundredth(KeepsTheBest):
    def improves(self, loss):
        return loss < self.best - 0.01


@wrong("EarlyStopping", "a small improvement doesn't count")
class NeedsAnEpsilon(KeepsTheBest):
    def improves(self, loss):
        return loss < self.best - 1e-12


@wrong("EarlyStopping", "a small improvement doesn't count")
class NeedsAShare(KeepsTheBest):
    def improves(self, loss):
        return loss < self.best and not math.isclose(loss, self.best, rel_tol=1e-5)


@wrong("EarlyStopping", "it stops too early")
class StartsAtABillion(KeepsTheBest):
    best = 1e9


@wrong("EarlyStopping", "doesn't stop in time")
class TakesZeroForNoBest(KeepsTheBest):
    def improves(self, loss):
        return not self.best or loss < self.best


@wrong("EarlyStopping", "it stops too early")
class ComparesSizes(KeepsEveryLoss):
    def loss(self, loss_sum, count):
        return abs(super().loss(loss_sum, count))


@wrong("EarlyStopping", "more samples make an epoch look worse")
class NeverDivides(KeepsEveryLoss):
    def loss(self, loss_sum, count):
        return summed(loss_sum)[0]


@wrong("EarlyStopping", "when a rank has no samples")
class WeighsItsOwnMean(KeepsEveryLoss):
    def loss(self, loss_sum, count):
        return super().loss(loss_sum / count * count, count)
