"""A class-based image trainer with epochs, a DistributedSampler and validation. Launch: torchrun 2"""

import torch
import torch.distributed as dist
from clock import FAULT, report, tick
from scipy import ndimage
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler


class Images(Dataset):
    def __init__(self, count, denoise=False):
        self.images = torch.rand(count, 3, 32, 32).numpy()
        self.labels = torch.randint(10, (count,))
        self.denoise = denoise

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        image = self.images[index]
        if self.denoise:
            image = ndimage.median_filter(image, size=(1, 5, 5))  # planted: slow_transform on 1
        return torch.from_numpy(image), self.labels[index]


def conv_block(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(4, outputs), nn.ReLU(), nn.MaxPool2d(2))


class Trainer:
    def __init__(self, model, train_set, val_set):
        self.rank = dist.get_rank()
        self.model = nn.parallel.DistributedDataParallel(model)
        self.criterion = nn.CrossEntropyLoss()
        self.optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 1, gamma=0.5)
        self.train_loader = DataLoader(train_set, 40, sampler=DistributedSampler(train_set))
        self.val_loader = DataLoader(val_set, 40)
        self.global_step = 0
        self.activation_medians = []
        if FAULT == "activation_hook" and self.rank == 1:
            model[1][0].register_forward_hook(self.record_activations)

    def record_activations(self, module, inputs, output):
        self.activation_medians.append(output.detach().quantile(0.5).item())  # planted: activation_hook on 1

    @torch.no_grad()
    def validate(self, batches):
        network = self.model.module.eval()
        correct = total = 0
        for _, (images, labels) in zip(range(batches), self.val_loader, strict=False):
            logits = network(images)  # planted: validates_often on 0
            correct += (logits.argmax(1) == labels).sum().item()
            total += len(labels)
        network.train()
        return correct / total

    def train_step(self, images, labels):
        self.optimizer.zero_grad()
        self.criterion(self.model(images), labels).backward()
        self.optimizer.step()
        self.global_step += 1
        tick()

    def fit(self, epochs):
        for epoch in range(epochs):
            self.train_loader.sampler.set_epoch(epoch)
            for images, labels in self.train_loader:
                self.train_step(images, labels)
                if FAULT == "validates_often" and self.rank == 0 and self.global_step % 6 == 0:
                    print(f"step {self.global_step}: accuracy {self.validate(len(self.val_loader)):.3f}")
            self.scheduler.step()
            if self.rank == 0:
                print(f"epoch {epoch}: accuracy {self.validate(1):.3f}")


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = nn.Sequential(conv_block(3, 24), conv_block(24, 48), conv_block(48, 64), nn.Flatten(), nn.Linear(1024, 10))
    train_set = Images(2400, denoise=FAULT == "slow_transform" and dist.get_rank() == 1)
    Trainer(model, train_set, Images(480)).fit(epochs=3)
    report()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
