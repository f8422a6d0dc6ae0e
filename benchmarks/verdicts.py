"""Real jobs with one planted fault each, and healthy ones. Is the first finding the right one, and only then?

python verdicts.py [NAME ...]     judge the jobs
python verdicts.py --advice       follow the advice for three of them, and measure the saving
python verdicts.py --xla          judge the jobs for torch_xla, on its CPU device
"""

import gc
import re
import sys
import tempfile
import time

import jobs
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, Dataset

from lightning_prof import PyTorchProfiler, SimpleProfiler


class Patches(Dataset):
    def __init__(self, batches=50, wait_s=0.0):
        self.length, self.wait_s, self.patch = 24 * batches, wait_s, torch.randn(32, 16, 16)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if self.wait_s:
            time.sleep(self.wait_s)
        return self.patch


class Net(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = jobs.small().net

    def training_step(self, batch, index):
        loss = self.net(batch).square().mean()
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, index):
        self.log("held_out", self.net(batch).square().mean())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def fit(model=None, train=None, val=None, profiler=SimpleProfiler, **options):
    with tempfile.TemporaryDirectory() as folder:
        profiler, model = profiler(), Net() if model is None else model
        trainer = pl.Trainer(
            **{**jobs.QUIET, "max_epochs": 3, "default_root_dir": folder, **options}, profiler=profiler
        )
        if isinstance(model, jobs.Job):
            trainer.fit(model)
        else:
            trainer.fit(model, train or DataLoader(Patches(), 24), val or DataLoader(Patches(4), 24))
        return profiler.run.to_dict()


def with_hook(name, hook):
    return type("Net", (Net,), {name: hook})()


def sleeping(seconds):
    return lambda self, *args, **kwargs: time.sleep(seconds(self))


class Remote(pl.loggers.logger.DummyLogger):
    def log_metrics(self, metrics, step):
        time.sleep(0.015)


def slow_to_start(worker):
    time.sleep(0.3)


class RowByRow(nn.Module):
    def forward(self, rows):
        return torch.stack([(row * 2 + 1).tanh() for row in rows.reshape(1536, -1)]).view_as(rows)


def row_by_row():
    model = Net()
    model.net[3] = RowByRow()
    return model


def compiled(dynamic):
    torch.compiler.reset()
    model = Net()
    model.net = torch.compile(model.net, backend="aot_eager", dynamic=dynamic)
    return model


def of_sizes(sizes):
    return DataLoader([torch.randn(24, 32, size, size) for size in sizes], batch_size=None)


def keeping(limit):
    kept = []
    return with_hook("on_train_batch_end", lambda *_: len(kept) < limit and kept.append(torch.ones(400_000)))


def saving_every(steps):
    model = Net()
    model.register_buffer("table", torch.randn(6_000_000))
    return fit(model, callbacks=[ModelCheckpoint(every_n_train_steps=steps)], enable_checkpointing=True)


def loading_with(workers, wait_s=0.0015):
    return fit(train=DataLoader(Patches(wait_s=wait_s), 24, num_workers=workers, persistent_workers=workers > 0))


def validating_every(batches):
    return fit(val=DataLoader(Patches(20), 24), val_check_interval=batches)


class Recurrent(nn.GRU):
    def forward(self, images):
        return super().forward(images.flatten(2).transpose(1, 2))[0]


def recurrent():
    model = Net()
    model.net = nn.Sequential(Recurrent(32, 32, batch_first=True))
    return model


class Hoarding(Patches):
    def __getitem__(self, index):
        vars(self).setdefault("kept", []).append(torch.ones(10_000))
        return self.patch


class Uploading(ModelCheckpoint):
    def on_train_batch_end(self, trainer, *args):
        super().on_train_batch_end(trainer, *args)
        time.sleep(0.1 * (trainer.global_step % 5 == 0))


class OnCpu(pl.accelerators.XLAAccelerator):
    @staticmethod
    def is_available():
        return True


def on_xla(model=None, train=None):
    return fit(model, train, accelerator=OnCpu(), devices=1, max_epochs=1, limit_val_batches=0)


# name: (the job, the kind and a part of the culprit of its first finding)
JOBS = {
    "healthy": (fit, None),
    "short": (lambda: fit(max_steps=5), None),
    "defaults": (lambda: fit(logger=True, enable_checkpointing=True), None),
    "uneven_batches": (lambda: fit(train=of_sizes([8, 24, 12, 6, 32, 16, 10] * 7)), None),
    "growing_batches": (
        lambda: fit(train=DataLoader([torch.randn(n, 32, 16, 16) for n in range(4, 64)], None), max_epochs=1),
        None,
    ),
    "traced_gru": (lambda: fit(recurrent(), profiler=PyTorchProfiler, max_steps=30), None),
    "accumulation": (lambda: fit(accumulate_grad_batches=8), None),
    "persistent_workers": (lambda: fit(train=DataLoader(Patches(), 24, num_workers=1, persistent_workers=True)), None),
    "compiled_once": (lambda: fit(compiled(None), DataLoader(Patches(), 23)), None),
    "cache_that_fills": (lambda: fit(keeping(150), max_epochs=6), None),
    "traced_resnet18": (lambda: fit(jobs.resnet(), profiler=PyTorchProfiler, max_steps=30), None),
    "traced_distilgpt2": (lambda: fit(jobs.distilgpt2(), profiler=PyTorchProfiler, max_steps=12), None),
    "slow_dataset": (lambda: loading_with(0), ("data", "Patches")),
    "too_few_workers": (lambda: loading_with(1, 0.003), ("data", "Patches")),
    "workers_each_epoch": (
        lambda: fit(train=DataLoader(Patches(10), 24, num_workers=1, worker_init_fn=slow_to_start), max_epochs=10),
        ("loader_startup", "Patches"),
    ),
    "slow_transfer": (
        lambda: fit(with_hook("on_after_batch_transfer", lambda self, batch, index: time.sleep(0.01) or batch)),
        ("transfer", "after"),
    ),
    "slow_epoch_end": (
        lambda: fit(with_hook("on_train_epoch_end", sleeping(lambda _: 0.7))),
        ("callback", "epoch_end"),
    ),
    "frequent_checkpoints": (lambda: saving_every(2), ("checkpoint", "ModelCheckpoint")),
    "uploading_checkpoints": (
        lambda: fit(callbacks=[Uploading(every_n_train_steps=5)], enable_checkpointing=True),
        ("checkpoint", "Uploading"),
    ),
    "leaking_dataset": (lambda: fit(train=DataLoader(Hoarding(), 24), max_epochs=6), ("memory_leak", "Hoarding")),
    "slow_logger": (lambda: fit(logger=Remote(), log_every_n_steps=1), ("logging", "Remote")),
    "frequent_validation": (lambda: validating_every(5), ("validation", "validation_step")),
    "slow_setup": (lambda: fit(with_hook("setup", sleeping(lambda _: 6))), ("setup", "Net.setup")),
    "collecting": (
        lambda: fit(with_hook("on_train_batch_end", lambda self, *_: self.global_step % 15 or gc.collect())),
        ("gc", "on_train_batch_end"),
    ),
    "recompiling": (
        lambda: fit(compiled(False), of_sizes(sorted([*range(13, 19)] * 8)), max_epochs=1),
        ("recompile", ""),
    ),
    "leak": (lambda: fit(keeping(10**9), max_epochs=6), ("memory_leak", "on_train_batch_end")),
    "python_loop_in_a_layer": (lambda: fit(row_by_row(), profiler=PyTorchProfiler, max_steps=30), ("hotspot", "net.3")),
    "stall": (
        lambda: fit(with_hook("on_after_backward", sleeping(lambda self: 2 * (self.global_step == 70)))),
        ("stall", "on_after_backward"),
    ),
    "slowing": (
        lambda: fit(with_hook("on_train_batch_start", sleeping(lambda self: self.global_step / 5000))),
        ("slowdown", "on_train_batch_start"),
    ),
}
XLA_JOBS = {
    "healthy_on_xla": (on_xla, None),
    "item_in_each_step": (
        lambda: on_xla(with_hook("on_before_backward", lambda self, loss: loss.item())),
        ("host_sync", "on_before_backward"),
    ),
    "new_shapes_on_xla": (lambda: on_xla(train=of_sizes(sorted([*range(10, 18)] * 5))), ("recompile", "")),
}
ADVISED = {
    "num_workers": (loading_with, 0),
    "every_n_train_steps": (saving_every, 2),
    "val_check_interval": (validating_every, 5),
}


def judge(name):
    job, expected = (JOBS | XLA_JOBS)[name]
    found = [(each["kind"], each["culprit"]) for each in job()["findings"]]
    right = not found if expected is None else bool(found) and found[0][0] == expected[0] and expected[1] in found[0][1]
    print(f"{name:26}{'right' if right else 'WRONG'}  {found}", flush=True)
    return right


def follow_advice():
    for setting, (job, value) in ADVISED.items():
        before = job(value)
        finding = before["findings"][0]
        advised = int(re.search(rf"{setting}=(\d+)", finding["advice"])[1])
        saved_s = before["wall_s"] - job(advised)["wall_s"]
        figures = f"of {before['wall_s']:.1f} s, promised {finding['saving_s']:.1f} s, measured {saved_s:.1f} s"
        print(f"{setting} from {value} to {advised}: {figures}")


if __name__ == "__main__":
    jobs.quiet()
    if sys.argv[1:] == ["--advice"]:
        follow_advice()
    else:
        names = XLA_JOBS if sys.argv[1:] == ["--xla"] else sys.argv[1:] or JOBS
        results = [jobs.apart(judge, name) for name in names]
        print(f"{sum(results)} of {len(results)} right")
        sys.exit(not all(results))
