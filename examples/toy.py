"""The small model and data that the other examples train."""

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_prof import record


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 14 * 14, 10))

    def training_step(self, batch, index):
        images, labels = batch
        with record("augment", phase="data"):
            images = images + 0.1 * torch.randn_like(images)
        return nn.functional.cross_entropy(self.net(images), labels)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def batches(count=40):
    return DataLoader(TensorDataset(torch.randn(32 * count, 3, 16, 16), torch.randint(10, (32 * count,))), 32)
