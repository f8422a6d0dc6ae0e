"""What slow checkpoints are told, on exact runs."""

import msgspec
import pytest
from synthetic import Script

from lightning_prof import Run

SAVE = ("[Callback]ModelCheckpoint.on_train_epoch_end", "save_checkpoint")


def finding_of(epochs, writes=1, save_s=1, lightning="2.6.0", **settings):
    checkpoint = {"name": "ModelCheckpoint", "every_n_epochs": 1, **settings}
    script = Script(checkpoints=[checkpoint], checkpoint_io="TorchCheckpointIO")
    script.train(150, epochs=epochs, after_epoch=lambda: [script.spend(SAVE, save_s) for _ in range(writes)])
    manifest = msgspec.structs.replace(script.manifest(), versions={"pytorch_lightning": lightning})
    (finding,) = Run(manifest, [script.rank_data()]).to_dict()["findings"]
    return finding


def test_a_short_fit_keeps_a_checkpoint():
    finding = finding_of(epochs=2)
    assert finding["advice"].startswith("Set every_n_epochs=2 (it is 1) in the ModelCheckpoint. The price")
    assert (finding["saving_s"], finding["effect"]) == (pytest.approx(1), "trade-off")


def test_the_only_save_is_not_told_to_go_to_the_background():
    assert [each["setting"] for each in finding_of(epochs=1, save_s=4)["remedies"]] == ["save_weights_only"]


def test_one_short_save_is_no_finding():
    script = Script().train(150)
    script.spend(SAVE, 1)
    assert script.findings() == []


@pytest.mark.parametrize(("lightning", "advised"), [("2.6.0", True), ("2.5.3", False)])
def test_the_background_comes_first_where_lightning_copies_the_weights(lightning, advised):
    finding = finding_of(epochs=10, lightning=lightning)
    assert (finding["remedies"][0]["value"] == "[AsyncCheckpointIO()]") == (finding["effect"] == "none") == advised


def test_save_last_doubles_the_writes():
    finding = finding_of(epochs=2, writes=2, save_last=True, save_top_k=1)
    assert finding["advice"].startswith('Set save_last="link" in the ModelCheckpoint. save_last=True writes each')
    assert (finding["saving_s"], finding["effect"]) == (pytest.approx(2), "none")
