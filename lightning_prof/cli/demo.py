"""`lightning-prof demo`: a real network on real data, slow for a reason that people meet, and then fixed."""

from __future__ import annotations

import argparse
import logging
import os
import warnings
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_prof.analysis.comparison import compare
from lightning_prof.analysis.units import duration
from lightning_prof.cli import terminal
from lightning_prof.profilers.simple import SimpleProfiler
from lightning_prof.report import comparison_text, text
from lightning_prof.run import Run

_EPOCHS = 6
_BATCH = 32
_HELD_OUT = 357


class DigitReader(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 64, 3, padding=1), nn.ReLU()
        )
        self.head = nn.Sequential(nn.Flatten(), nn.Linear(64 * 8 * 8, 128), nn.ReLU(), nn.Linear(128, 10))

    def training_step(self, batch: Any, index: int) -> torch.Tensor:
        return nn.functional.cross_entropy(self.head(self.features(batch[0])), batch[1])

    def validation_step(self, batch: Any, index: int) -> None:
        self.log("accuracy", (self.head(self.features(batch[0])).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=1e-3)


def _digits() -> tuple[TensorDataset, TensorDataset]:
    """The UCI handwritten digits of E. Alpaydin and C. Kaynak, as scikit-learn ships them."""
    try:
        from sklearn.datasets import load_digits
    except ImportError:
        raise ValueError(
            "The demo needs scikit-learn for its data. Install it with: pip install scikit-learn"
        ) from None
    digits = load_digits()
    images = torch.tensor(digits.images / 16, dtype=torch.float32)[:, None]
    labels = torch.tensor(digits.target)
    return TensorDataset(images[_HELD_OUT:], labels[_HELD_OUT:]), TensorDataset(images[:_HELD_OUT], labels[:_HELD_OUT])


def _warm_up() -> None:
    """A process pays for much in its first step, and the fix would get the credit for that."""
    model = DigitReader()
    train, _ = _digits()
    model.training_step(train[:_BATCH], 0).backward()
    model.configure_optimizers().step()


def _fit(folder: str, every_n_train_steps: int) -> Run:
    train, held_out = _digits()
    torch.manual_seed(0)
    profiler = SimpleProfiler()
    trainer = pl.Trainer(
        accelerator="cpu",
        max_epochs=_EPOCHS,
        default_root_dir=folder,
        profiler=profiler,
        callbacks=[ModelCheckpoint(every_n_train_steps=every_n_train_steps)],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    with terminal.working(
        f"Training with ModelCheckpoint(every_n_train_steps={every_n_train_steps})", also_in_logs=True
    ):
        trainer.fit(DigitReader(), DataLoader(train, _BATCH, shuffle=True), DataLoader(held_out, _BATCH))
    terminal.show(f"It reads {trainer.callback_metrics['accuracy']:.1%} of the held-out digits.\n\n")
    return profiler.run


def main(arguments: argparse.Namespace) -> None:
    warnings.filterwarnings("ignore", module=r"(pytorch_)?lightning\.")
    logging.disable(logging.INFO)
    folders = [os.path.join(arguments.dir, name) for name in ("slow", "fixed")]
    _warm_up()
    slow = _fit(folders[0], every_n_train_steps=1)
    terminal.show(slow.summary() + "\n")
    advised = [finding for finding in slow.to_dict()["findings"] if finding["kind"] == "checkpoint"]
    if not advised:
        terminal.show("Checkpoints are cheap on this machine, so there is nothing to fix.\n")
        return
    terminal.show("Now the same job, with the advice taken.\n")
    fixed = _fit(folders[1], int(advised[0]["advice"].partition("every_n_train_steps=")[2].split()[0]))
    difference, _, _ = comparison_text.render(compare([slow], [fixed], slow.thresholds)).partition("\n\n")
    saved_s = slow.lead.wall_s - fixed.lead.wall_s
    is_first_advice = advised[0]["effect"] == "trade-off"  # else the saving is that of writing in the background
    promised = f", and {duration(advised[0]['saving_s'])} promised" if is_first_advice else ""
    terminal.show(
        f"{text.verdict(fixed, fixed.thresholds)}\n\n"
        f"It took {duration(fixed.lead.wall_s)} instead of {duration(slow.lead.wall_s)}: {duration(saved_s)} saved"
        f"{promised}.\n"
        f"{difference}\n\n"
        f"Next: lightning-prof report {folders[0]} --html report.html\n"
        f"      lightning-prof compare {folders[0]} {folders[1]}\n"
    )
