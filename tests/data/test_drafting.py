"""`init` writes training settings for the device that it sees."""

import re

import pandas as pd
import pytest

from fairray import init_job, load_job
from tests.support import ROOT

# The GPUs' generations, and whether the CPU has bfloat16.
DEVICES = [
    ([], False, 2, "float32"),
    ([], True, 2, "bfloat16"),
    ([6], True, "all", "float32"),
    ([9, 7], True, "all", "float16"),
    ([8], False, "all", "bfloat16"),
]


def drafted(table, folder):
    table.to_csv(folder / "t.csv", index=False)
    init_job(folder / "t.csv", file := folder / "job.yaml")
    return file


@pytest.fixture(scope="module")
def large(manifest):
    rows = pd.concat([pd.read_csv(manifest)] * 8, ignore_index=True)
    return rows.assign(image=[f"{number}.png" for number in rows.index])


@pytest.mark.parametrize("labelled", [False, True])
@pytest.mark.parametrize(("generations", "has_bfloat16", "blocks", "precision"), DEVICES)
def test_the_settings_suit_the_device(
    large, tmp_path, monkeypatch, labelled, generations, has_bfloat16, blocks, precision
):
    monkeypatch.setattr("torch.cpu._is_avx512_bf16_supported", lambda: has_bfloat16)
    monkeypatch.setattr("torch.cuda.is_available", lambda: bool(generations))
    monkeypatch.setattr("torch.cuda.device_count", lambda: len(generations))
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda number: (generations[number], 0))
    monkeypatch.setattr("torch.cuda.get_device_name", lambda number: "card")
    file = drafted(large.drop(columns=[] if labelled else "disease"), tmp_path)
    assert ("cluster.workers: 2" in file.read_text()) == (len(generations) == 2)
    job = load_job(file, {"data.images": str(tmp_path)})
    model, train = job.model, job.train
    if labelled:
        recipe = load_job(ROOT / "jobs/ham10000-finetune.yaml", {"train.precision": precision})
        assert (model, train, job.evaluation) == (recipe.model, recipe.train, recipe.evaluation)
        assert job.fairness == recipe.fairness.model_copy(update={"attributes": job.fairness.attributes})
    else:
        assert (model.train_image, model.train_text, train.precision) == (blocks, blocks, precision)
        assert (train.epochs, train.micro_batch_size) == (10, "auto")


def test_a_small_table_is_not_fine_tuned_and_a_large_one_is_offered_its_head_frozen(large, tmp_path_factory):
    small, file = (drafted(rows, tmp_path_factory.mktemp("draft")) for rows in (large[:400], large))
    small, tuned = (load_job(of, {"data.images": str(of.parent)}) for of in (small, file))
    file.write_text(re.sub(r"(?m)^train:.*\n", "", file.read_text()).replace("# train:", "train:"))
    offered = load_job(file, {"data.images": str(file.parent)})
    assert small.train.epochs == 0 and small.fairness.max_loss
    assert (offered.towers, offered.train, offered.fairness) == (small.towers, small.train, tuned.fairness)
