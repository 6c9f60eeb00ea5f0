"""Answers to lesson 12. They are long, so most are one script with a fault or two switched on."""

import io
import itertools
import json
import os
import tempfile
from os import replace
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn, save
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from ddpgrade.exercises.lesson12_capstone.original import make_model, one_process
from ddpgrade.kit.answers import right, wrong

BY_LAUNCH = ("main_weights", "main_scores", "main_files", "main_resume")


class Usual:
    """A right answer in the usual style. Each wrong one below changes a method or a setting."""

    restored = ("model", "optimizer", "scheduler")

    def __init__(self, args):
        dist.init_process_group("gloo")
        self.args, self.rank, self.ranks = args, dist.get_rank(), dist.get_world_size()
        data = torch.load(args.data)
        self.train_set, self.test_set = (TensorDataset(*data[part]) for part in ("train", "test"))
        args.out.mkdir(parents=True, exist_ok=True)
        self.loader = DataLoader(self.train_set, self.batch_size(), sampler=self.sampler())
        self.seed()
        self.model = make_model()
        self.wrapped = DDP(self.model)
        self.optimizer = torch.optim.SGD(self.model.parameters(), self.lr(), momentum=0.9)
        steps = args.epochs * len(self.loader)
        self.scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, steps)
        self.log, self.step, self.train_loss = [], 0, 0.0
        self.resume()
        for epoch in self.epochs():
            self.train(epoch)
            self.report({"epoch": epoch, **self.scores()})
            self.train_loss = 0.0
        self.save_model()
        self.leave()

    def batch_size(self):
        return self.args.batch_size // self.ranks

    def sampler(self):
        return DistributedSampler(self.train_set, seed=self.args.seed)

    def seed(self):
        torch.manual_seed(self.args.seed)

    def lr(self):
        return self.args.lr

    def epochs(self):
        return range(len(self.log) + 1, self.args.epochs + 1)

    def batches(self, epoch):
        self.loader.sampler.set_epoch(epoch)
        return itertools.islice(self.loader, self.step - (epoch - 1) * len(self.loader), None)

    def backward(self, loss):
        loss.backward()

    def train(self, epoch):
        for images, labels in self.batches(epoch):
            self.optimizer.zero_grad()
            loss = F.cross_entropy(self.wrapped(images), labels)
            self.backward(loss)
            nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            self.optimizer.step()
            self.scheduler.step()
            self.train_loss += loss.item() * len(labels)
            self.step += 1
            if self.checkpoint_is_due():
                self.checkpoint()

    def summed(self, number):
        total = torch.tensor(float(number))
        dist.all_reduce(total)
        return total.item()

    def test_shard(self):
        return list(range(self.rank, len(self.test_set), self.ranks))

    def test_mean(self, values):
        return self.summed(values.sum()) / self.summed(len(values))

    def train_mean(self):
        return self.summed(self.train_loss) / len(self.train_set)

    @torch.no_grad()
    def scores(self):
        images, labels = self.test_set[self.test_shard()]
        outputs = self.model(images)
        return {
            "train_loss": self.train_mean(),
            "test_loss": self.test_mean(F.cross_entropy(outputs, labels, reduction="none")),
            "accuracy": self.test_mean(outputs.argmax(1) == labels),
        }

    def writes(self):
        return self.rank == 0

    def prints(self):
        return self.rank == 0

    def write(self, path, content):
        draft = path.with_suffix(".draft")
        draft.write_bytes(content)
        os.replace(draft, path)

    def save(self, path, value):
        buffer = io.BytesIO()
        torch.save(value, buffer)
        if self.writes():
            self.write(path, buffer.getvalue())

    def report(self, entry):
        self.log.append(entry)
        if self.writes():
            self.write(self.args.out / "log.json", json.dumps(self.log).encode())
        if self.prints():
            print(f"epoch {entry['epoch']}: {entry['accuracy']:.0%} right")

    def save_model(self):
        self.save(self.args.out / "model.pt", self.model.state_dict())

    def checkpoint_file(self):
        return self.args.out / "checkpoint.pt"

    def checkpoint_is_due(self):
        return self.step % self.args.save_every == 0

    def loss_to_save(self):
        return self.summed(self.train_loss) / self.ranks

    def checkpoint(self):
        state = {name: getattr(self, name).state_dict() for name in Usual.restored}
        self.save(self.checkpoint_file(), (state, self.log, self.step, self.loss_to_save()))

    def resume(self):
        if self.checkpoint_file().exists():
            state, self.log, self.step, self.train_loss = torch.load(self.checkpoint_file())
            for name in self.restored:
                getattr(self, name).load_state_dict(state[name])

    def leave(self):
        dist.destroy_process_group()


def by_hand(args):
    """No sampler, loader or wrapper: blocks, two micro-batches, and a last rank that writes."""
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    data = torch.load(args.data)
    (images, labels), (test_images, test_labels) = data["train"], data["test"]
    os.makedirs(args.out, exist_ok=True)
    torch.manual_seed(args.seed)
    model = make_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=args.lr, momentum=0.9)
    per_epoch = len(labels) // args.batch_size
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs * per_epoch)
    parts, losses, log = [model, optimizer, scheduler], [], []

    def publish(name, write):
        if rank == ranks - 1:
            with tempfile.NamedTemporaryFile(dir=args.out, delete=False) as draft:
                write(draft)
            os.rename(draft.name, args.out / name)

    if earlier := sorted(args.out.glob("step-*.pt")):
        states, losses, log = torch.load(earlier[-1])
        for part, state in zip(parts, states, strict=True):
            part.load_state_dict(state)
    for step in range(len(losses), args.epochs * per_epoch):
        epoch, place = divmod(step, per_epoch)
        shuffle = torch.Generator().manual_seed(args.seed + epoch + 1)
        order = torch.randperm(len(labels), generator=shuffle).view(per_epoch, ranks, -1)
        optimizer.zero_grad()
        loss = torch.zeros(())
        for piece in order[place, rank].chunk(2):
            share = F.cross_entropy(model(images[piece]), labels[piece], reduction="sum")
            (share / args.batch_size).backward()
            loss += share.detach() / args.batch_size
        for tensor in [loss, *(parameter.grad for parameter in model.parameters())]:
            dist.all_reduce(tensor)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        losses.append(loss.item())
        if place + 1 == per_epoch:
            pieces = [None] * ranks
            with torch.inference_mode():
                dist.all_gather_object(pieces, model(test_images.tensor_split(ranks)[rank]))
            outputs = torch.cat(pieces)
            log.append(
                {
                    "epoch": epoch + 1,
                    "train_loss": sum(losses[-per_epoch:]) / per_epoch,
                    "test_loss": F.cross_entropy(outputs, test_labels).item(),
                    "accuracy": (outputs.argmax(1) == test_labels).float().mean().item(),
                    "lr": scheduler.get_last_lr()[0],
                }
            )
            publish("log.json", lambda file: file.write(json.dumps(log).encode()))
            if rank == ranks - 1:
                print(f"[job] epoch {epoch + 1}: done")
        if (step + 1) % args.save_every == 0:
            state = [part.state_dict() for part in parts], losses, log
            publish(f"step-{step:04}.pt", lambda file, state=state: torch.save(state, file))
    publish("model.pt", lambda file: torch.save(model.state_dict(), file))
    dist.barrier()
    if rank == ranks - 1:
        for checkpoint in args.out.glob("step-*.pt"):
            checkpoint.unlink()
    dist.destroy_process_group()


for requirement in (*BY_LAUNCH, "main_torchrun"):
    for answer in (Usual, by_hand):
        right(requirement)(answer)
    wrong(requirement, "the ranks don't train together")(one_process)


@right("main_files")
@wrong("main_resume", "a kill can leave one of them newer than the rest")
class EachRankSavesItsOwn(Usual):
    def checkpoint_file(self):
        return self.args.out / f"checkpoint-{self.rank}.pt"

    def loss_to_save(self):
        return self.train_loss

    def save(self, path, value):
        if self.writes() or path == self.checkpoint_file():
            torch.save(value, path.with_suffix(".draft"))
            path.with_suffix(".draft").replace(path)


@wrong("main_resume", "a kill can leave one of them newer than the rest")
class EachRankSavesItsOwnInPlace(EachRankSavesItsOwn):
    def save(self, path, value):
        if self.writes() or path == self.checkpoint_file():
            torch.save(value, path)
        dist.barrier()


@wrong("main_resume", "a kill can leave one of them newer than the rest")
class EachRankSavesWithAnImportedSave(EachRankSavesItsOwn):
    def save(self, path, value):
        if self.writes() or path == self.checkpoint_file():
            save(value, path)
        dist.barrier()


@wrong("main_resume", "a kill can leave one of them newer than the rest")
class EachRankSavesWithAnImportedReplace(EachRankSavesItsOwn):
    def save(self, path, value):
        if self.writes() or path == self.checkpoint_file():
            torch.save(value, path.with_suffix(".draft"))
            replace(path.with_suffix(".draft"), path)


@wrong("main_resume", "a kill can leave one of them newer than the rest")
class SavesTheOptimizerApart(Usual):
    restored = ("model", "scheduler")

    def checkpoint(self):
        super().checkpoint()
        self.save(self.args.out / "optimizer.pt", self.optimizer.state_dict())

    def resume(self):
        super().resume()
        if self.step:
            self.optimizer.load_state_dict(torch.load(self.args.out / "optimizer.pt"))


@right("main_files")
@right("main_resume")
class AlsoKeepsEveryCheckpoint(Usual):
    """Two files at each save, of which a restart needs only one."""

    def checkpoint(self):
        (self.args.out / "history").mkdir(exist_ok=True)
        self.save(self.args.out / "history" / f"{self.step}.pt", self.model.state_dict())
        super().checkpoint()


@right("main_files")
class LinksToItsCheckpoint(Usual):
    def checkpoint(self):
        super().checkpoint()
        if self.writes() and not (link := self.args.out / "latest.pt").exists():
            link.symlink_to(self.checkpoint_file().name)


# The same weights. A script that has them wrong can still meet the other requirements.


@wrong("main_weights", "the work isn't divided")
class NoSampler(Usual):
    def batch_size(self):
        return self.args.batch_size

    def sampler(self):
        return DistributedSampler(self.train_set, 1, 0, seed=self.args.seed)


@right("main_scores")
@right("main_resume")
@wrong("main_torchrun", "main_weights must pass first")
@wrong("main_weights", "aren't equal shares of `args.batch_size`")
class WholeBatchEach(Usual):
    def batch_size(self):
        return self.args.batch_size


@wrong("main_weights", "the work isn't divided")
class ShardsByLocalRank(Usual):
    def sampler(self):
        local_rank = int(os.environ["LOCAL_RANK"])
        return DistributedSampler(self.train_set, self.ranks, local_rank, seed=self.args.seed)


@wrong("main_weights", "don't add up to one process's batch")
class DefaultSeed(Usual):
    def sampler(self):
        return DistributedSampler(self.train_set)


@wrong("main_weights", "repeats the order of the one before")
class SetsEpochOnce(Usual):
    def batches(self, epoch):
        self.loader.sampler.set_epoch(1)
        return self.loader


@wrong("main_resume", "two runs with the same options differ")
@wrong("main_weights", "starts from other weights")
class Unseeded(Usual):
    def seed(self):
        pass


@wrong("main_weights", "the learning rate isn't one process's")
class ScalesTheRate(Usual):
    def lr(self):
        return self.args.lr * self.ranks


@wrong("main_weights", "another step than one process does")
class DividesTheLoss(Usual):
    def backward(self, loss):
        (loss / self.ranks).backward()


@wrong("main_files", "doesn't train on the script's loss")
@wrong("main_resume", "doesn't train on the script's loss")
class MakesUpItsLabels(Usual):
    def sampler(self):
        images, labels = self.train_set.tensors
        self.train_set.tensors = images, torch.zeros_like(labels)
        return super().sampler()


@wrong("main_weights", "Does every forward pass go through the wrapper?")
class BypassesTheWrapper(Usual):
    def train(self, epoch):
        self.wrapped = self.model
        super().train(epoch)


# An exact log


@wrong("main_scores", "the evaluation isn't divided")
class EveryRankScoresAll(Usual):
    def test_shard(self):
        return list(range(len(self.test_set)))


@right("main_weights")
@right("main_files")
@wrong("main_torchrun", "main_scores must pass first")
@wrong("main_scores", "counts some samples twice")
class Padded(Usual):
    def test_shard(self):
        return list(DistributedSampler(self.test_set, shuffle=False))


@wrong("main_scores", "never scored")
class DropsTheLast(Usual):
    def test_shard(self):
        return list(DistributedSampler(self.test_set, shuffle=False, drop_last=True))


@wrong("main_scores", "the mean of the ranks' means")
class MeanOfMeans(Usual):
    def test_mean(self, values):
        return self.summed(values.float().mean()) / self.ranks


@wrong("main_scores", "train_loss describes one rank's samples only")
class OwnTrainingLoss(Usual):
    def train_mean(self):
        return self.train_loss / len(self.train_set)


@wrong("main_scores", "is rounded")
class RoundsToFiveDecimals(Usual):
    def scores(self):
        return {name: round(value, 5) for name, value in super().scores().items()}


@wrong("main_scores", "with a test set of 2 samples")
class NeedsASampleOnEachRank(Usual):
    def test_mean(self, values):
        return self.summed(values.float().mean() * len(values)) / len(self.test_set)


@wrong("main_scores", "calls don't match")
class SumsAfterEachBatch(Usual):
    def test_mean(self, values):
        sums = [self.summed(batch.sum()) for batch in values.split(self.batch_size())]
        return sum(sums) / len(self.test_set)


@wrong("main_scores", "it would hang")
class SumsOnRankZero(Usual):
    def scores(self):
        return super().scores() if self.rank == 0 else {"accuracy": 0}

    def epochs(self):
        return [1]


# Written once, and whole


@right("main_weights")
@right("main_scores")
@wrong("main_files", "several ranks write")
class OneWriterOnEachNode(Usual):
    def writes(self):
        return os.environ["LOCAL_RANK"] == "0"


@wrong("main_files", "in a job of one rank, it leaves no log")
class RankOneWrites(Usual):
    def writes(self):
        return self.rank == 1


@wrong("main_files", "should be printed once")
class EveryRankPrints(Usual):
    def prints(self):
        return True


@wrong("main_files", "should be printed once")
class PrintsEpochsFromZero(Usual):
    def prints(self):
        if self.rank == 0:
            print(f"epoch {len(self.log) - 1}: done")


@wrong("main_files", "That is checkpoints/latest.pt")
class SavesInPlaceInASubfolder(Usual):
    def checkpoint_file(self):
        (self.args.out / "checkpoints").mkdir(exist_ok=True)
        return self.args.out / "checkpoints" / "latest.pt"

    def write(self, path, content):
        if path == self.checkpoint_file():
            path.write_bytes(content)
        else:
            super().write(path, content)


@right("main_resume")
@wrong("main_torchrun", "main_files must pass first")
@wrong("main_files", "a file in `args.out` is written in place")
class SavesInPlace(Usual):
    def save(self, path, value):
        if self.writes():
            torch.save(value, path)


@wrong("main_files", "log.json changes after it has got its name")
class RenamesAnOpenFile(Usual):
    def write(self, path, content):
        with open(path.with_suffix(".draft"), "wb") as draft:
            draft.write(content)
            os.replace(draft.name, path)


@wrong("main_files", "is removed before it is replaced")
class RemovesFirst(Usual):
    def write(self, path, content):
        path.unlink(missing_ok=True)
        super().write(path, content)


@wrong("main_files", "is outside `args.out`")
class DraftsInTheTemporaryFolder(Usual):
    def write(self, path, content):
        draft = Path(tempfile.gettempdir(), "draft")
        draft.write_bytes(content)
        draft.replace(path)


@wrong("main_files", "doesn't fit a plain `make_model()`")
class SavesTheWrapper(Usual):
    def save_model(self):
        self.save(self.args.out / "model.pt", self.wrapped.state_dict())


@wrong("main_files", "isn't brought up to date after every epoch")
class LogsAtTheEnd(Usual):
    def write(self, path, content):
        if path.name != "log.json" or len(self.log) == self.args.epochs:
            super().write(path, content)


@wrong("main_files", "isn't brought up to date after every epoch")
class LogsEverySecondEpoch(Usual):
    def write(self, path, content):
        if path.name != "log.json" or len(self.log) % 2:
            super().write(path, content)


# It survives a kill


@wrong("main_torchrun", "main_resume must pass first")
@wrong("main_resume", "it starts over")
class NeverResumes(Usual):
    def resume(self):
        pass


@wrong("main_resume", "loses more than `save_every` steps")
class SavesOnceAnEpoch(Usual):
    def checkpoint_is_due(self):
        return self.step % len(self.loader) == 0


@wrong("main_resume", "loses its place in the data")
class RestartsTheEpoch(Usual):
    def batches(self, epoch):
        self.loader.sampler.set_epoch(epoch)
        return self.loader


@wrong("main_resume", "the same batch gives another step")
class ForgetsMomentum(Usual):
    def resume(self):
        super().resume()
        self.optimizer.state.clear()


@wrong("main_resume", "leaves its schedule")
class ForgetsTheScheduler(Usual):
    restored = ("model", "optimizer")


@wrong("main_resume", "the log's train_loss is off")
class SavesRankZerosLoss(Usual):
    def loss_to_save(self):
        return self.train_loss


@wrong("main_resume", "the log doesn't have each epoch once")
class SkipsAnUnscoredEpoch(Usual):
    def epochs(self):
        return range(self.step // len(self.loader) + 1, self.args.epochs + 1)


@wrong("main_resume", "loses its place in the data")
class CountsFromTheRestart(Usual):
    """Right after one kill, and wrong after a second in the same epoch."""

    skip = 0

    def batches(self, epoch):
        self.loader.sampler.set_epoch(epoch)
        skip, self.skip = self.skip, 0
        for done, batch in enumerate(itertools.islice(self.loader, skip, None), start=1):
            self.done = done
            yield batch

    def loss_to_save(self):
        return super().loss_to_save(), self.done

    def resume(self):
        super().resume()
        if self.step:
            self.train_loss, self.skip = self.train_loss


@wrong("main_resume", "the log doesn't have each epoch once")
class CheckpointsBeforeItLogs(Usual):
    def report(self, entry):
        self.log.append(entry)
        self.train_loss = 0.0
        self.checkpoint()
        super().report(self.log.pop())


@wrong("main_resume", "the log doesn't have each epoch once")
class TakesTheLogFromItsFile(Usual):
    """Right unless an epoch was logged after the latest checkpoint."""

    def epochs(self):
        epochs, file = super().epochs(), self.args.out / "log.json"
        self.log = json.loads(file.read_text()) if file.exists() else []
        return epochs


@right("main_resume")
class TrimsTheLogFromItsFile(TakesTheLogFromItsFile):
    def epochs(self):
        epochs = super().epochs()
        del self.log[epochs.start - 1 :]
        return epochs


@wrong("main_resume", "loses more than `save_every` steps")
class CountsWithinTheEpoch(Usual):
    """Right only if `save_every` divides an epoch."""

    def checkpoint_is_due(self):
        return (self.step - len(self.log) * len(self.loader)) % self.args.save_every == 0


@wrong("main_resume", "`save_every` is 1")
class SavesOnARemainderOfOne(Usual):
    def checkpoint_is_due(self):
        return self.step % self.args.save_every == 1


@right("main_resume")
class AlsoSavesAfterEachEpoch(CountsWithinTheEpoch):
    def report(self, entry):
        super().report(entry)
        self.train_loss = 0.0
        self.checkpoint()


@wrong("main_resume", "it leaves no model")
class TakesTheLastCheckpointForTheEnd(AlsoSavesAfterEachEpoch):
    def resume(self):
        super().resume()
        self.nothing_to_do = not self.epochs()

    def save_model(self):
        if not self.nothing_to_do:
            super().save_model()


@right("main_weights")
@wrong("main_resume", "Is there a checkpoint in `args.out`")
class CheckpointsInTheWorkingFolder(Usual):
    def checkpoint_file(self):
        return Path("checkpoint.pt")


# Under the real torchrun


@wrong("main_torchrun", "never leaves the process group")
class StaysInTheGroup(Usual):
    def leave(self):
        pass


@wrong("main_torchrun", "under torchrun, after a kill, it starts over")
class ACheckpointForEachStart(Usual):
    def checkpoint_file(self):
        return self.args.out / f"start-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}.pt"
