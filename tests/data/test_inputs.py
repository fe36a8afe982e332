import re
import shutil
from contextlib import nullcontext

import numpy as np
import open_clip
import pytest
import torch
from PIL import Image

import fairray
from fairray.data.long_texts import overflowing, windows_of
from fairray.data.manifest import load_dataset
from fairray.data.row_cache import fill
from fairray.experiments.stages.inputs import InputMaker
from fairray.model.loading import load_backend
from fairray.model.trainable import TrainableModel
from fairray.training.batches import Batches
from tests.support import FROZEN, edited_manifest, predictions

FILLER = "the patient was seen again today and " * 15


def prepared(job):
    dataset, model = load_dataset(job), TrainableModel(load_backend(job.model, 0), job.model)
    return dataset, model, InputMaker(job, dataset, model, fill, fairray.Listener()).inputs()


@pytest.fixture(scope="module")
def long_rural_notes(manifest, tmp_path_factory):
    return edited_manifest(
        manifest,
        tmp_path_factory.mktemp("long") / "rows.csv",
        lambda rows: rows.assign(note=rows.note.mask(rows.clinic == "rural", FILLER + rows.note)),
    )


def test_workers_get_open_clips_pixels_from_the_listed_files_alone(make_job, manifest, tmp_path, monkeypatch):
    monkeypatch.setenv("FAIRRAY_CACHE", str(tmp_path / "cache"))
    shutil.copytree(manifest.parent / "scans", tmp_path / "scans")
    Image.effect_noise((90, 50), 60).save(tmp_path / "scans/0-left.png")
    settings = (f"data.images={tmp_path}", "model.train_text=projection")
    dataset, _, inputs = prepared(make_job(*settings))
    rows = np.array([399, 0, 7, 0])
    transform = open_clip.image_transform(32, is_train=False)
    expected = [transform(Image.open(tmp_path / name).convert("RGB")) for name in dataset.images[rows]]
    for other in ("model.image_size=16", "data.decoding.intensity=image"):
        assert set(prepared(make_job(*settings, other))[2].images.cached.paths).isdisjoint(inputs.files())
    for file, copy in zip(inputs.files(), inputs.relocated(tmp_path / "node").files(), strict=True):
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, copy)
    texts = inputs.texts(inputs.text_ids[rows])
    shutil.rmtree(tmp_path / "scans")
    shutil.rmtree(tmp_path / "cache")
    moved = inputs.relocated(tmp_path / "node").take(rows)
    assert torch.equal(moved.images(np.arange(4)), torch.stack(expected))
    assert torch.equal(moved.texts(moved.text_ids), texts)


def test_too_long_is_exact_and_windows_cover_every_word():
    tokenizer = open_clip.SimpleTokenizer()
    texts = ["eye " * words for words in (1, 74, 75, 76, 200)]
    assert overflowing(tokenizer, texts, 77).tolist() == [len(tokenizer.encode(t)) + 2 > 77 for t in texts]
    words = [f"x{chr(97 + n // 26)}{chr(97 + n % 26)}" for n in range(150)]
    (windows,) = windows_of(tokenizer, [" ".join(words)], 77)
    read = {word for tokens in tokenizer(windows) for word in tokenizer.decode(tokens[1:].tolist()).split()}
    assert read >= set(words)


def test_windows_reach_a_notes_end_and_depend_on_the_step_alone(make_job, long_rural_notes):
    job = make_job(long_rural_notes, "data.long_texts=window")
    dataset, model, inputs = prepared(job)
    rural = np.flatnonzero(np.array(dataset.attributes["clinic"].values()) == "rural")
    urban = np.setdiff1d(np.arange(len(dataset)), rural)
    row = next(row for row in rural if dataset.texts[row].endswith("lesion"))
    drawn = [inputs.training_text_ids(np.arange(len(dataset)), step) for step in range(100)]
    read = [model.backend.tokenizer.decode(inputs.texts.tokens[ids[row]].tolist()) for ids in drawn]
    assert 0 < sum("lesion" in text for text in read) < len(read)
    assert all((ids[urban] == inputs.text_ids[urban]).all() for ids in drawn)
    first, again = (Batches(job, dataset, inputs).at(2) for _ in range(2))
    assert torch.equal(first.texts[first.text_index], inputs.texts(again.text_ids))
    assert not np.isin(first.text_ids, inputs.text_ids).all()


def test_a_run_reports_long_texts_and_skips_and_its_model_remembers_the_decoding(
    make_job, manifest, long_rural_notes, tmp_path, monkeypatch
):
    monkeypatch.setattr("fairray.experiments.lifecycle.mirrored", lambda *arguments: nullcontext())
    shutil.copytree(manifest.parent / "scans", tmp_path / "scans")
    (tmp_path / "scans/0-left.png").unlink()
    settings = (
        long_rural_notes,
        f"data.images={tmp_path}",
        "data.bad_images=skip",
        *FROZEN,
        "train.epochs=1",
    )
    job = make_job(*settings, "data.long_texts=window", "data.decoding.intensity=[0, 4095]")
    folder = fairray.train(job, tmp_path / "run", local=True)
    assert folder.summary().long_texts["attributes"]["clinic"] == {"rural": 1, "urban": 0}
    report = folder.report_file.read_text()
    assert "<th>rural</th><td>100.0%</td>" in report
    assert re.search(r"Excluded for a bad image</th>\s*<td[^>]*>1</td>", report)
    monkeypatch.setattr("fairray.experiments.stages.exporting.write_run_report", lambda *arguments: None)
    again = fairray.evaluate(folder.path, make_job(*settings), tmp_path / "again")
    assert again.job().data.decoding == job.data.decoding
    np.testing.assert_allclose(predictions(again).score, predictions(folder).score, atol=1e-6)
