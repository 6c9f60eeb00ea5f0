"""Training with transformers' Trainer. With the argument "hang", only rank 0 evaluates."""

import sys

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

arguments = TrainingArguments(
    output_dir="trainer",
    use_cpu=True,
    ddp_backend="gloo",
    ddp_find_unused_parameters=False,
    per_device_train_batch_size=4,
    num_train_epochs=2,
    save_strategy="epoch",
    disable_tqdm=True,
    report_to=[],
)
set_seed(0)
rows = [{"input_ids": row, "labels": row} for row in torch.randint(32, (42, 8))]
dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
tokens = {"vocab_size": 32, "bos_token_id": 0, "eos_token_id": 0}
model = GPT2LMHeadModel(GPT2Config(n_embd=16, n_layer=1, n_head=2, **tokens, **dropout))
trainer = Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:9])
trainer.train()
if "hang" not in sys.argv or trainer.is_world_process_zero():
    scores = trainer.evaluate()
if trainer.is_world_process_zero():
    print("result", scores["eval_loss"])
torch.distributed.destroy_process_group()
