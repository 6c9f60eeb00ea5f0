"""Training with Lightning. With the argument "hang", one rank has a batch more than the other."""

import sys

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))

    def training_step(self, batch, index):
        return nn.functional.mse_loss(self.layers(batch[0]), batch[1])

    def validation_step(self, batch, index):
        self.log("loss", self.training_step(batch, index), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


lightning.seed_everything(0)
hang = "hang" in sys.argv
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=2,
    strategy="ddp",
    max_epochs=3,
    logger=False,
    enable_progress_bar=False,
    use_distributed_sampler=not hang,
)
size = 64 + 8 * hang * trainer.global_rank
data = TensorDataset(torch.randn(size, 4), torch.randn(size, 1))
trainer.fit(Regression(), DataLoader(data, 8, shuffle=True), None if hang else DataLoader(data, 8))
trainer.print("result", trainer.callback_metrics["loss"].item())
