"""Scripts of several kinds, written the ordinary way, for `tuning.py`. They know nothing of the profiler.

python ordinary.py NAME [--expert settings]
"""

import argparse
import os
import time

import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset, TensorDataset


def half_precision(expert):
    has_instructions = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return "bf16-mixed" if expert and has_instructions else "32-true"


class Classifier(pl.LightningModule):
    def __init__(self, net, fused):
        super().__init__()
        self.net = net
        self.fused = fused or None

    def training_step(self, batch, index):
        loss = functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch, index):
        self.log("val_loss", functional.cross_entropy(self.net(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-4, fused=self.fused)


def table(expert):
    """A wide network on rows of numbers, with micro-batches that were chosen for a smaller machine."""
    layers = [layer for _ in range(4) for layer in (nn.Linear(1024, 1024), nn.GELU())]
    model = Classifier(nn.Sequential(nn.Linear(64, 1024), *layers, nn.Linear(1024, 5)), fused=expert)
    rows = TensorDataset(torch.randn(2560, 64), torch.randint(5, (2560,)))
    size = 32 if expert else 4
    trainer = pl.Trainer(max_epochs=2, accumulate_grad_batches=32 // size, precision=half_precision(expert))
    return trainer, model, DataLoader(rows, size, shuffle=True)


class OnANetworkDisk(Dataset):
    def __init__(self, count):
        self.pictures = torch.randn(count, 3, 32, 32)

    def __len__(self):
        return len(self.pictures)

    def __getitem__(self, index):
        time.sleep(0.003)
        return self.pictures[index], index % 10


def pictures(expert):
    """A convolutional network with validation, whose pictures are slow to arrive."""
    layers = [nn.Conv2d(3, 32, 3, padding=1)]
    for width in (32, 64):
        layers += [nn.BatchNorm2d(width), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(width, 2 * width, 3, padding=1)]
    model = Classifier(nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10)), fused=expert)
    if expert:
        model.to(memory_format=torch.channels_last)
    workers = {"num_workers": 4, "persistent_workers": True} if expert else {}
    train = DataLoader(OnANetworkDisk(1280), 32, shuffle=True, **workers)
    validation = DataLoader(OnANetworkDisk(160), 32, **workers)
    return pl.Trainer(max_epochs=4, precision=half_precision(expert)), model, train, validation


class Adversaries(pl.LightningModule):
    def __init__(self, fused):
        super().__init__()
        self.automatic_optimization = False
        self.fused = fused or None
        self.maker = nn.Sequential(nn.Linear(32, 512), nn.ReLU(), nn.Linear(512, 1024), nn.ReLU(), nn.Linear(1024, 784))
        self.judge = nn.Sequential(nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 256), nn.ReLU(), nn.Linear(256, 1))

    def training_step(self, real, index):
        for_maker, for_judge = self.optimizers()
        made = self.maker(torch.randn(len(real), 32))
        self.update(for_judge, functional.softplus(self.judge(made.detach())) + functional.softplus(-self.judge(real)))
        self.update(for_maker, functional.softplus(-self.judge(made)))

    def update(self, optimizer, losses):
        optimizer.zero_grad()
        self.manual_backward(losses.mean())
        optimizer.step()
        self.log("loss", losses.mean(), prog_bar=True)

    def configure_optimizers(self):
        return [torch.optim.Adam(net.parameters(), 1e-4, fused=self.fused) for net in (self.maker, self.judge)]


def gan(expert):
    """Two optimisers that are stepped by hand, and anomaly mode left on."""
    trainer = pl.Trainer(max_epochs=3, detect_anomaly=not expert)
    return trainer, Adversaries(fused=expert), DataLoader(torch.rand(4096, 784), 32, shuffle=True)


def two_ranks(expert):
    """A transformer on two ranks, with the search for unused parameters and with accumulation."""
    os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(192, 4, 768, 0.0, batch_first=True), 4)
    net = nn.Sequential(nn.Embedding(500, 192), encoder, nn.Flatten(), nn.Linear(8 * 192, 5))
    rows = TensorDataset(torch.randint(500, (2400, 8)), torch.randint(5, (2400,)))
    size = 8 if expert else 2
    strategy = pl.strategies.DDPStrategy(find_unused_parameters=not expert, gradient_as_bucket_view=expert)
    trainer = pl.Trainer(max_epochs=1, devices=2, strategy=strategy, accumulate_grad_batches=8 // size)
    return trainer, Classifier(net, fused=expert), DataLoader(rows, size)


SCRIPTS = {script.__name__: script for script in (table, pictures, gan, two_ranks)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("name", choices=SCRIPTS)
    parser.add_argument("--expert", choices=["settings"], help="with the settings that an expert would choose")
    arguments = parser.parse_args()
    pl.seed_everything(0)
    trainer, *to_fit = SCRIPTS[arguments.name](bool(arguments.expert))
    started_s = time.perf_counter()
    trainer.fit(*to_fit)
    if trainer.is_global_zero:
        print(f"\nfit took {time.perf_counter() - started_s:.2f} s")
