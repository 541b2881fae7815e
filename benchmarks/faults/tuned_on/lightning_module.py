"""Lightning with DDP. Launch: torchrun 2"""

import time

import lightning
import torch
import torch.nn.functional as F
from clock import FAULT, report, tick
from torch import nn
from torch.utils.data import DataLoader


class Blocks:
    def __init__(self):
        self.block = torch.randn(2000, 192)

    def __len__(self):
        return 2 * 93

    def __getitem__(self, index):
        if FAULT == "slow_disk" and torch.distributed.get_rank() == 1:
            time.sleep(0.03)  # planted: slow_disk on 1
        return self.block


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(192, 192), nn.GELU())))

    def training_step(self, batch, index):
        return F.mse_loss(self.layers(batch), batch)

    def on_train_batch_end(self, output, batch, index):
        tick()
        if FAULT == "callback" and self.global_rank == 0 and index % 6 == 5:
            torch.linalg.svd(torch.randn(800, 800))  # planted: callback on 0

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


trainer = lightning.Trainer(accelerator="cpu", devices=2, max_epochs=1, logger=False, enable_checkpointing=False)
trainer.fit(Model(), DataLoader(Blocks()))
report()
