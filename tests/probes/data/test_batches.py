"""Looking at batches, in real fits."""

import collections
import dataclasses

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from toys import Toy, eventually, trainer

from lightning_prof import SimpleProfiler

Pair = collections.namedtuple("Pair", ["image", "label"])


@dataclasses.dataclass
class Record:
    image: torch.Tensor
    label: torch.Tensor


class Ignoring(Toy):
    def training_step(self, batch, batch_idx):
        return self.net(torch.ones(8)).sum()

    def validation_step(self, batch, batch_idx):
        pass


def batches_of(train, val=None, model=None):
    profiler = SimpleProfiler()
    loaders = [each and DataLoader(range(len(each)), None, collate_fn=each.__getitem__) for each in (train, val)]
    trainer(profiler).fit(model or Ignoring(), *loaders)
    return profiler.run


def text(*lengths, width=20):
    real = torch.arange(width) < torch.tensor(lengths)[:, None]
    return {"input_ids": torch.arange(2, width + 2) * real, "attention_mask": real.long()}


IMAGE = torch.zeros(2, 3, 5, 5)
LABEL = torch.tensor([1, 0])


@pytest.mark.parametrize(
    ("batch", "names"),
    [
        ([IMAGE, LABEL], ["batch[0]", "batch[1]"]),
        ({"image": IMAGE, "more": {"label": LABEL, "path": "a.png"}}, ["image", "more.label"]),
        (collections.UserDict(image=IMAGE, label=LABEL), ["image", "label"]),
        (Pair(IMAGE, LABEL.numpy()), ["image", "label"]),
        (Record(IMAGE, LABEL), ["image", "label"]),
    ],
)
def test_names_shapes_and_dtypes(batch, names):
    train = batches_of([batch] * 3).to_dict()["batches"]["train"]
    assert train["tensors"] == [
        {"name": names[0], "shape": [2, 3, 5, 5], "dtype": "float32"},
        {"name": names[1], "shape": [2], "dtype": "int64"},
    ]
    assert (train["tokens_per_s"], train["padding_share"]) == (None, None)


def test_tokens_and_padding_for_each_loop():
    run = batches_of([text(3, 7)] * 12, [text(20, 10)] * 4)
    data = run.to_dict()
    assert [data["batches"][loop]["padding_share"] for loop in ("train", "validate")] == [0.75, 0.25]
    assert data["batches"]["train"]["tokens_per_s"] == pytest.approx(10 * data["steps"]["train"]["steps_per_s"])
    assert "input_ids int64[2, 20]" in run.summary()
    assert "75% padding" in " ".join(run.summary().split())


def test_later_batches_are_inspected_now_and_then():
    class Waiting(Ignoring):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if batch_idx == 100:
                stage = self.trainer.profiler._current
                eventually(lambda: stage.scheduler._inbox)

    record = batches_of([text(3, 7)] * 200, model=Waiting()).lead.state.batches["train"]
    assert 16 < record.sampled < 50
    assert record.counts[-1].step > 16


def test_a_batch_is_left_as_it_was():
    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function.__name__)
            return super().__torch_function__(function, types, args, kwargs)

    class Resizing(Ignoring):
        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            return batch

        def on_train_batch_end(self, outputs, batch, batch_idx):
            batch["input_ids"].resize_(50, 50)  # which fails once NumPy has seen it

    watched = torch.ones(2, 20, dtype=torch.long).as_subclass(Watched)
    seen = []
    run = batches_of([{**text(3, 7), "watched": watched}], model=Resizing(nn.Linear(8, 1)))
    assert [each["name"] for each in run.to_dict()["batches"]["train"]["tensors"]][-1] == "watched"
    assert seen == []


def test_a_plain_loop():
    profiler = SimpleProfiler(save=False)
    with profiler:
        for _ in profiler.iterate([text(3, 7)] * 5):
            pass
    assert profiler.run.to_dict()["batches"]["train"]["padding_share"] == 0.75
