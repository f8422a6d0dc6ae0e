"""Ordinary models of many kinds, with nothing planted. None may draw a finding.

python healthy.py [NAME ...]
"""

import copy
import itertools
import math
import sys
import tempfile

import jobs
import pytorch_lightning as pl
import torch
import torchmetrics
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from lightning_prof import SimpleProfiler

SECONDS = 8


class Model(pl.LightningModule):
    def training_step(self, batch, index):
        loss = self.loss(*batch)
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-4)

    def train_dataloader(self):
        columns = [each.expand(5000, *each.shape) for each in self.batch()]
        return DataLoader(TensorDataset(*columns), None)


def convolutions(*widths, stride=1):
    pairs = itertools.pairwise(widths)
    return nn.Sequential(
        *(nn.Sequential(nn.Conv2d(a, b, 3, stride, 1), nn.BatchNorm2d(b), nn.SiLU()) for a, b in pairs)
    )


def dense(*widths):
    pairs = itertools.pairwise(widths)
    return nn.Sequential(*[layer for a, b in pairs for layer in (nn.Linear(a, b), nn.GELU())][:-1])


class WithMetrics(Model):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(convolutions(3, 32, 64, 128, stride=2), nn.Flatten(), nn.Linear(2048, 10))
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=10)

    def batch(self):
        return torch.randn(64, 3, 32, 32), torch.randint(10, (64,))

    def loss(self, images, labels):
        logits = self.net(images)
        self.log("accuracy", self.accuracy(logits, labels))
        return functional.cross_entropy(logits, labels)


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.project = nn.Linear(width, 3 * width)
        self.mix = dense(width, 4 * width, width)

    def forward(self, tokens):
        parts = self.project(self.norm(tokens)).unflatten(2, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        scores = parts[0] @ parts[1].transpose(2, 3) / math.sqrt(parts.shape[-1])
        scores = scores.masked_fill(torch.ones_like(scores).triu(1).bool(), -math.inf)
        tokens = tokens + (scores.softmax(3) @ parts[2]).transpose(1, 2).flatten(2)
        return tokens + self.mix(tokens)


class DeepAndThinGpt(Model):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(256, 32)
        self.blocks = nn.ModuleList(Attention(32) for _ in range(24))

    def batch(self):
        return (torch.randint(256, (4, 33)),)

    def loss(self, tokens):
        state = self.words(tokens[:, :-1])
        for block in self.blocks:
            state = block(state)
        return functional.cross_entropy((state @ self.words.weight.T).transpose(1, 2), tokens[:, 1:])


class Decoder(Model):
    def __init__(self):
        super().__init__()
        self.encoder = nn.GRU(32, 96, batch_first=True)
        self.cell = nn.GRUCell(96, 96)
        self.head = nn.Linear(96, 50)

    def batch(self):
        return torch.randn(16, 20, 32), torch.randint(50, (16, 30))

    def loss(self, speech, letters):
        memory, state = self.encoder(speech)
        state = state[0]
        logits = []
        for _ in range(letters.shape[1]):
            weights = (memory @ state[:, :, None]).softmax(1)
            state = self.cell((weights * memory).sum(1), state)
            logits.append(self.head(state))
        return functional.cross_entropy(torch.stack(logits, 2), letters)


class Gan(Model):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.maker = dense(64, 256, 512, 784)
        self.critic = dense(784, 512, 256, 1)

    def batch(self):
        return (torch.randn(128, 784),)

    def training_step(self, batch, index):
        for_maker, for_critic = self.optimizers()
        fakes = self.maker(torch.randn(128, 64))
        mixed = torch.lerp(batch[0], fakes.detach(), torch.rand(128, 1)).requires_grad_()
        (slope,) = torch.autograd.grad(self.critic(mixed).sum(), mixed, create_graph=True)
        gap = self.critic(fakes.detach()).mean() - self.critic(batch[0]).mean()
        for_critic.zero_grad()
        self.manual_backward(gap + (slope.norm(dim=1) - 1).square().mean())
        for_critic.step()
        for_maker.zero_grad()
        self.manual_backward(-self.critic(fakes).mean())
        for_maker.step()

    def configure_optimizers(self):
        return [torch.optim.Adam(net.parameters(), 1e-4) for net in (self.maker, self.critic)]


class DiffusionWithAverage(Model):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(convolutions(3, 32, 32, 32), nn.Conv2d(32, 3, 1))
        self.average = copy.deepcopy(self.net).requires_grad_(False)
        self.register_buffer("kept", torch.linspace(0.9999, 0.98, 1000).cumprod(0))

    def batch(self):
        return (torch.randn(16, 3, 32, 32),)

    def loss(self, images):
        kept = self.kept[torch.randint(1000, (len(images), 1, 1, 1))]
        noise = torch.randn_like(images)
        return functional.mse_loss(self.net(kept.sqrt() * images + (1 - kept).sqrt() * noise), noise)

    def on_train_batch_end(self, *_):
        for average, weight in zip(self.average.parameters(), self.net.parameters(), strict=True):
            average.lerp_(weight.detach(), 0.001)


class Graph(Model):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(dense(128, 64) for _ in range(4))

    def batch(self):
        return torch.randn(2000, 64), torch.randint(2000, (2, 12_000)), torch.randint(64, (2000,))

    def loss(self, nodes, edges, labels):
        for layer in self.layers:
            heard = torch.zeros_like(nodes).index_add_(0, edges[1], nodes[edges[0]])
            nodes = layer(torch.cat([nodes, heard], 1)).relu()
        return functional.cross_entropy(nodes, labels)


class Clicks(Model):
    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(500, 16) for _ in range(26))
        self.net = dense(26 * 16, 256, 128, 1)

    def batch(self):
        return torch.randint(500, (512, 26)), torch.rand(512, 1)

    def loss(self, fields, clicks):
        vectors = [table(fields[:, column]) for column, table in enumerate(self.tables)]
        return functional.binary_cross_entropy_with_logits(self.net(torch.cat(vectors, 1)), clicks)


class Experts(Model):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(128, 16)
        self.experts = nn.ModuleList(dense(128, 256, 128) for _ in range(16))

    def batch(self):
        return (torch.randn(1024, 128),)

    def loss(self, tokens):
        weights, chosen = self.router(tokens).softmax(1).max(1)
        result = torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            (rows,) = torch.where(chosen == number)
            result.index_add_(0, rows, expert(tokens[rows]) * weights[rows, None])
        return functional.mse_loss(result, tokens)


class Physics(Model):
    def __init__(self):
        super().__init__()
        self.net = dense(2, 64, 64, 64, 1)

    def batch(self):
        return (torch.rand(1024, 2),)

    def loss(self, points):
        points = points.clone().requires_grad_()
        (slope,) = torch.autograd.grad(self.net(points).sum(), points, create_graph=True)
        (bend,) = torch.autograd.grad(slope[:, 0].sum(), points, create_graph=True)
        return (slope[:, 1] - bend[:, 0]).square().mean()


class Speech(Model):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Conv1d(129, 128, 5, 2), nn.ReLU(), nn.Conv1d(128, 30, 5))

    def batch(self):
        return torch.randn(16, 16_000), torch.randint(1, 30, (16, 20))

    def loss(self, waves, letters):
        spectra = torch.stft(waves, 256, window=torch.hann_window(256), return_complex=True).abs().log1p()
        scores = self.net(spectra).permute(2, 0, 1).log_softmax(2)
        return functional.ctc_loss(scores, letters, [len(scores)] * 16, [20] * 16)


class Bert(Model):
    def __init__(self):
        from transformers import BertConfig, BertForMaskedLM

        super().__init__()
        sizes = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 4, "num_attention_heads": 2}
        self.net = BertForMaskedLM(BertConfig(vocab_size=2000, **sizes))

    def batch(self):
        return (torch.randint(1, 2000, (8, 48)),)

    def loss(self, tokens):
        return self.net(tokens, labels=tokens).loss


MODELS = {model.__name__: model for model in Model.__subclasses__()}


def judge(name):
    """With Lightning's default logger and checkpoints."""
    with tempfile.TemporaryDirectory() as folder:
        profiler = SimpleProfiler()
        options = {**jobs.QUIET, "logger": True, "enable_checkpointing": True, "default_root_dir": folder}
        pl.Trainer(**options, max_time={"seconds": SECONDS}, profiler=profiler).fit(MODELS[name]())
        data = profiler.run.to_dict()
    right = not data["findings"] and "your lines" in data["checked"]
    said = " ".join(each["evidence"] for each in data["findings"])
    print(f"{name:22}{'right' if right else 'WRONG'}  {data['steps']['train']['count']} steps  {said}", flush=True)
    return right


if __name__ == "__main__":
    jobs.quiet()
    results = [jobs.apart(judge, name) for name in sys.argv[1:] or MODELS]
    print(f"{sum(results)} of {len(results)} right")
    sys.exit(not all(results))
