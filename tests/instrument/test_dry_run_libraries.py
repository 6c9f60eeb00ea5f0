"""Libraries that ask for GPUs get simulated ones, under the real command."""

import json
import subprocess

import pytest

pytestmark = pytest.mark.slow

COMMON = """
import os
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

DEVICE = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.manual_seed(0)
DATA = [{"x": x, "labels": x.sum(0, keepdim=True)} for x in torch.randn(32, 4)]


class Net(nn.Linear):
    def forward(self, x, labels):
        output = super().forward(x)
        assert (output.device, output.dtype) == (DEVICE, torch.float16)
        return {"loss": nn.functional.mse_loss(output, labels)}


net = Net(4, 1)
before = net.weight.tolist()
"""
END = """
assert dist.get_backend() == "nccl" and net.weight.tolist() != before
"""
PROGRAMS = {
    "accelerate": """
from accelerate import Accelerator

accelerator = Accelerator(mixed_precision="fp16")
model, optimizer, loader = accelerator.prepare(
    net, torch.optim.SGD(net.parameters(), lr=0.01), DataLoader(DATA, 2, shuffle=True)
)
for batch in loader:
    optimizer.zero_grad()
    accelerator.backward(loss := model(**batch)["loss"])
    optimizer.step()
assert accelerator.scaler.get_scale() > 1 and len(accelerator.gather(loss)) == 2
accelerator.save_state("state")
accelerator.wait_for_everyone()
accelerator.load_state("state")
""",
    "trainer": """
from transformers import Trainer, TrainingArguments

options = TrainingArguments(
    "out", fp16=True, tf32=True, per_device_train_batch_size=2, learning_rate=0.01, report_to=[],
    save_steps=8, skip_memory_metrics=False,
)
trainer = Trainer(net, options, train_dataset=DATA, eval_dataset=DATA)
trainer.train()
trainer.train(resume_from_checkpoint="out/checkpoint-8")
trainer.evaluate()
""",
    "lightning": """
import lightning


class Task(lightning.LightningModule):
    def training_step(self, batch):
        loss = self.net(**batch)["loss"]
        self.log("loss", loss, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


task = Task()
task.net = net
trainer = lightning.Trainer(
    accelerator="gpu", devices=2, strategy="ddp", precision="16-mixed", max_epochs=2, logger=False
)
trainer.fit(task, DataLoader(DATA, 2, shuffle=True, pin_memory=True))
""",
}


@pytest.mark.parametrize("library", PROGRAMS)
def test_a_library_trains_in_mixed_precision_on_simulated_gpus(library, tmp_path):
    (tmp_path / "train.py").write_text(COMMON + PROGRAMS[library] + END)
    command = ["ddplab", "run", "--simulated-gpus", "2", "--json", "report.json", "train.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads((tmp_path / "report.json").read_text())
    assert [found for found in report["findings"] if found["level"] == "bug"] == []
    assert {"shared-gpu", "wrong-device"}.isdisjoint(found["kind"] for found in report["findings"])
    assert any("2 simulated GPUs" in text for text in report["checked"])
