import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_prof.action_names import parse
from lightning_prof.actions import PHASES


@pytest.mark.parametrize(
    ("name", "short", "phase"),
    [
        ("[Strategy]SingleDeviceStrategy.training_step", "training_step", "forward"),
        ("[LightningModule]Net.training_step", "Net.training_step", "forward"),
        ("[LightningModule]Net.optimizer_step", "Net.optimizer_step", "optimizer"),
        ("[LightningDataModule]Data.on_after_batch_transfer", "Data.on_after_batch_transfer", "transfer"),
        (
            "[Callback]EarlyStopping{'monitor': 'val.loss'}.on_validation_end",
            "EarlyStopping.on_validation_end",
            "callbacks",
        ),
        ("[Callback]ModelCheckpoint{'a': '}.'}.on_train_batch_end", "ModelCheckpoint.on_train_batch_end", "callbacks"),
        ("[_TrainingEpochLoop].train_dataloader_next", "train_dataloader_next", "data"),
        ("optimizer_step", "optimizer_step", "optimizer"),
        ("[mine]a.b", "[mine]a.b", None),
    ],
)
def test_names_are_parsed(name, short, phase):
    assert (parse(name).short, parse(name).phase) == (short, phase)


@given(st.sampled_from(["", "[Callback]", "[Strategy]", "[Loop]", "[", "[]"]), st.text())
def test_any_text_is_a_name(prefix, rest):
    action = parse(prefix + rest)
    assert action.name == prefix + rest
    assert action.phase in (*PHASES, None)
