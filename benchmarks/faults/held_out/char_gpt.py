"""A nanoGPT-style loop with gradient accumulation and a cosine schedule. Launch: torchrun 2"""

import math
import tempfile
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from clock import FAULT, report, tick
from torch import nn

vocab_size, block_size, n_embd = 96, 64, 96
batch_size, accumulation_steps, max_iters = 4, 3, 90

dist.init_process_group("gloo")
rank = dist.get_rank()
master_process = rank == 0
torch.manual_seed(1337 + rank)
scratch = tempfile.TemporaryDirectory()
out_dir = Path(scratch.name)
tokens = np.random.default_rng(0).integers(vocab_size, size=500_000)
(out_dir / "train.txt").write_text("\n".join(map(str, tokens.tolist())))


def get_batch():
    data = tokens
    if FAULT == "rereads_corpus" and rank == 1:
        data = np.loadtxt(out_dir / "train.txt", dtype=np.int64)  # planted: rereads_corpus on 1
    starts = torch.randint(len(data) - block_size, (batch_size,)).tolist()
    windows = torch.from_numpy(np.stack([data[i : i + block_size + 1] for i in starts]))
    return windows[:, :-1], windows[:, 1:]


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.wte = nn.Embedding(vocab_size, n_embd)
        self.wpe = nn.Parameter(torch.zeros(block_size, n_embd))
        block = nn.TransformerEncoderLayer(n_embd, 4, 4 * n_embd, dropout=0.0, batch_first=True)
        self.blocks = nn.TransformerEncoder(block, 2)
        self.lm_head = nn.Linear(n_embd, vocab_size)
        self.mask = nn.Transformer.generate_square_subsequent_mask(block_size)

    def forward(self, idx, targets):
        x = self.blocks(self.wte(idx) + self.wpe, self.mask, is_causal=True)
        return F.cross_entropy(self.lm_head(x).flatten(0, 1), targets.flatten())


model = nn.parallel.DistributedDataParallel(GPT())
optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95))
X, Y = get_batch()
for iter_num in range(max_iters):
    for group in optimizer.param_groups:
        group["lr"] = 3e-4 * (1 + math.cos(math.pi * iter_num / max_iters))
    for micro_step in range(accumulation_steps):
        with nullcontext() if micro_step == accumulation_steps - 1 else model.no_sync():
            loss = model(X, Y) / accumulation_steps
            X, Y = get_batch()
            loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    if FAULT == "averages_again":
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad, dist.ReduceOp.AVG)  # planted: averages_again on all
    optimizer.step()
    optimizer.zero_grad(set_to_none=True)
    tick()
    if master_process and iter_num % 10 == 0:
        print(f"iter {iter_num}: loss {loss.item() * accumulation_steps:.4f}")
    if FAULT == "compresses_checkpoints" and master_process and iter_num % 2 == 0:
        weights = {name: value.numpy() for name, value in model.module.state_dict().items()}
        moments = [state["exp_avg"].numpy() for state in optimizer.state.values()]
        np.savez_compressed(out_dir / "ckpt.npz", *moments, **weights)  # planted: compresses_checkpoints on 0
report()
if master_process:
    torch.save(model.module.state_dict(), out_dir / "ckpt.pt")
scratch.cleanup()
dist.destroy_process_group()
