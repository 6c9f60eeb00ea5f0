"""The one-process script that the lesson starts from. Every requirement compares with it."""

import json
from argparse import Namespace

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

PIXELS = 64


def make_model() -> nn.Module:
    return nn.Sequential(nn.Linear(PIXELS, 48), nn.Tanh(), nn.Linear(48, 10))


def model_with(weights: Tensor) -> nn.Module:
    model = make_model()
    nn.utils.vector_to_parameters(weights, model.parameters())
    return model.requires_grad_(False)


def one_process(args: Namespace) -> None:
    data = torch.load(args.data)
    train_set, test_set = TensorDataset(*data["train"]), TensorDataset(*data["test"])
    args.out.mkdir(parents=True, exist_ok=True)

    torch.manual_seed(args.seed)
    model = make_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=args.lr, momentum=0.9)
    total_steps = args.epochs * len(train_set) // args.batch_size
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, total_steps)

    log = []
    for epoch in range(1, args.epochs + 1):
        shuffle = torch.Generator().manual_seed(args.seed + epoch)
        order = torch.randperm(len(train_set), generator=shuffle).tolist()
        train_loss = 0.0
        model.train()
        for images, labels in DataLoader(train_set, args.batch_size, sampler=order):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(images), labels)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            train_loss += loss.item() * len(labels)

        test_loss, hits = 0.0, 0
        model.eval()
        with torch.no_grad():
            for images, labels in DataLoader(test_set, args.batch_size):
                outputs = model(images)
                test_loss += F.cross_entropy(outputs, labels, reduction="sum").item()
                hits += (outputs.argmax(1) == labels).sum().item()

        entry = {
            "epoch": epoch,
            "train_loss": train_loss / len(train_set),
            "test_loss": test_loss / len(test_set),
            "accuracy": hits / len(test_set),
        }
        log.append(entry)
        (args.out / "log.json").write_text(json.dumps(log, indent=1))
        print(f"epoch {epoch}: loss {entry['train_loss']:.2f}, {entry['accuracy']:.0%} right")

    torch.save(model.state_dict(), args.out / "model.pt")
