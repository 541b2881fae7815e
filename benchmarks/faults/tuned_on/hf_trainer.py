"""A small GPT-2 in transformers' Trainer. Launch: torchrun 2"""

import os
import tempfile
import time

import torch
from clock import FAULT, report, tick
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments


class Reporter(TrainerCallback):
    def on_step_end(self, args, state, control, **others):
        tick()
        if FAULT == "reporter" and os.environ["RANK"] == "1" and state.global_step % 10 == 0:
            time.sleep(0.5)  # planted: reporter on 1


def collate(rows):
    if FAULT == "slow_collate":
        sorted(range(400_000), key=str)  # planted: slow_collate on all
    return {"input_ids": torch.stack(rows), "labels": torch.stack(rows)}


model = GPT2LMHeadModel(GPT2Config(vocab_size=256, n_positions=64, n_embd=96, n_layer=2, n_head=2))
with tempfile.TemporaryDirectory() as folder:
    settings = TrainingArguments(folder, max_steps=93, save_strategy="no", report_to=[], use_cpu=True)
    data = list(torch.randint(256, (2000, 64)))
    Trainer(model, settings, collate, data, callbacks=[Reporter()]).train()
report()
