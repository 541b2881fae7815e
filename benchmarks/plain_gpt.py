"""The peer for `time_to_loss.py`: a plain PyTorch loop with the settings of nanoGPT's recipe for a CPU.

4 layers, 4 heads, width 128, no biases, 2,000 steps of 12 random windows of 64 characters, AdamW at 1e-3 with 100
steps of warm-up and a cosine to 1e-4. It validates once, at the end, and saves nothing. Prints its result as JSON.
"""

import json
import math
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

CONTEXT, BATCH = 64, 12


class Layer(nn.Module):
    def __init__(self, heads, width):
        super().__init__()
        self.heads, self.norms = heads, nn.ModuleList(nn.LayerNorm(width, bias=False) for _ in range(2))
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.up, self.down = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)

    def forward(self, x):
        heads = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in self.qkv(self.norms[0](x)).chunk(3, 2))
        x = x + self.out(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norms[1](x))))


class Model(nn.Module):
    def __init__(self, vocabulary, layers=4, heads=4, width=128, context=CONTEXT):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
        self.body = nn.Sequential(*(Layer(heads, width) for _ in range(layers)), nn.LayerNorm(width, bias=False))
        for name, weight in self.named_parameters():
            if weight.dim() == 2:
                last_of_branch = name.endswith(("out.weight", "down.weight"))
                nn.init.normal_(weight, std=0.02 / math.sqrt(2 * layers) if last_of_branch else 0.02)

    def forward(self, windows):
        logits = F.linear(self.body(self.tokens(windows[:, :-1]) + self.positions.weight), self.tokens.weight)
        return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def rate(step, steps):
    if step < 100:
        return 1e-3 * (step + 1) / 101
    return 1e-4 + 9e-4 * (1 + math.cos(math.pi * (step - 100) / (steps - 100))) / 2


def main(path, steps=2000):
    torch.manual_seed(1337)
    text = Path(path).read_text(encoding="utf-8")
    ids = {character: index for index, character in enumerate(sorted(set(text)))}
    tokens = torch.tensor([ids[character] for character in text])
    train, valid = tokens.tensor_split([int(0.9 * len(tokens))])
    model = Model(len(ids))
    groups = [
        {"params": [p for p in model.parameters() if p.dim() == 2], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.dim() < 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99))
    windows = train.unfold(0, CONTEXT + 1, 1)
    for step in range(steps):
        for group in optimizer.param_groups:
            group["lr"] = rate(step, steps)
        model(windows[torch.randint(len(windows), (BATCH,))]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    windows = valid.unfold(0, CONTEXT + 1, CONTEXT)
    with torch.no_grad():
        loss = sum(model(batch).item() * len(batch) for batch in windows.split(32)) / len(windows)
    print(json.dumps({"loss": loss, "parameters": sum(p.numel() for p in model.parameters())}))


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
