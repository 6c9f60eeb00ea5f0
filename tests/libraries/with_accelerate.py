"""Training with Accelerate. With the argument "hang", only the main process gathers."""

import sys

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
torch.manual_seed(0)
data = TensorDataset(torch.randn(70, 4), torch.randn(70, 1))
model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
model, optimizer, training, validation = accelerator.prepare(
    model, optimizer, DataLoader(data, 4, shuffle=True), DataLoader(data, 4)
)
for _ in range(3):
    for x, y in training:
        with accelerator.accumulate(model):
            accelerator.backward(nn.functional.mse_loss(model(x), y))
            optimizer.step()
            optimizer.zero_grad()
with torch.no_grad():
    errors = torch.cat([accelerator.gather_for_metrics(model(x) - y) for x, y in validation])
if "hang" in sys.argv and accelerator.is_main_process:
    accelerator.gather(errors)
accelerator.print("result", len(errors), errors.square().mean().item())
accelerator.end_training()
