"""`init` writes training settings for the device that it sees."""

import re

import pandas as pd
import pytest

from fairray import init_job, load_job
from tests.support import ROOT

DEVICES = [([], 2, "float32"), ([6], "all", "float32"), ([9, 7], "all", "float16"), ([8], "all", "bfloat16")]


@pytest.mark.parametrize("labelled", [False, True])
@pytest.mark.parametrize(("generations", "blocks", "precision"), DEVICES)
def test_the_settings_suit_the_device(
    manifest, tmp_path, monkeypatch, labelled, generations, blocks, precision
):
    monkeypatch.setattr("torch.cuda.is_available", lambda: bool(generations))
    monkeypatch.setattr("torch.cuda.device_count", lambda: len(generations))
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda number: (generations[number], 0))
    monkeypatch.setattr("torch.cuda.get_device_name", lambda number: "card")
    pd.read_csv(manifest)[:40].drop(columns=[] if labelled else "disease").to_csv(tmp_path / "t.csv")
    init_job(tmp_path / "t.csv", file := tmp_path / "job.yaml")
    assert ("cluster.workers: 2" in file.read_text()) == (len(generations) == 2)
    if labelled:
        assert load_job(file).train.epochs == 0
        # As its comment says.
        without = re.sub(r"(?m)^(model|train):.*\n", "", file.read_text())
        file.write_text(re.sub(r"(?m)^# (model|train):", r"\1:", without))
    model, train = load_job(file).model, load_job(file).train
    if labelled:
        recipe = load_job(ROOT / "jobs/ham10000-finetune.yaml")
        assert (model, train) == (recipe.model, recipe.train.model_copy(update={"precision": precision}))
    else:
        assert (model.train_image, model.train_text, train.precision) == (blocks, blocks, precision)
        assert (train.epochs, train.micro_batch_size) == (10, "auto")
