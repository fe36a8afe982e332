import io
import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch

import fairray
from fairray import RunError, UserError
from fairray.model import open_clip_backend
from fairray.model.rehearsal import rehearse
from tests.data.test_image_stores import write
from tests.support import FROZEN, edited_manifest, predictions


def test_predict_gives_the_scores_and_decisions_that_were_judged(run, manifest):
    judged = predictions(run)
    found = fairray.predict(run.path, [manifest.parent / name for name in judged.image])
    np.testing.assert_allclose(found.score, judged.score, atol=1e-5)
    assert list(judged.decision == "yes") == list(judged.score > run.summary().threshold)
    assert list(found.prediction) == list(judged.decision.mask(found.unfamiliar, "(unfamiliar)"))
    assert list(found.unfamiliar[judged.split == "test"]) == list(judged.unfamiliar[judged.split == "test"])
    assert found.problem.isna().all() and 0 < (found.prediction == "yes").mean() < 1


def test_an_image_of_another_kind_gets_no_decision_and_keeps_its_row(run, manifest, strangers, command):
    found = fairray.predict(run.path, [manifest.parent / "scans/0-left.png", *strangers])
    assert list(found.unfamiliar) == [False, True, True, True]
    assert set(found.prediction[1:]) == {"(unfamiliar)"} and found.score.notna().all()
    assert "3 of 4 images are unlike" in command("predict", run.path, *strangers, manifest, status=2)


def test_the_report_gives_the_share_flagged_in_each_group(run):
    rows, audit = predictions(run).query("split == 'test'"), run.metrics()["test"]
    shares = {name: group.unfamiliar for name, group in audit.attributes["clinic"].groups.items()}
    assert shares == pytest.approx(rows.groupby("clinic").unfamiliar.mean().to_dict())
    assert audit.count == len(rows) and audit.unfamiliar < 0.1
    assert "Images flagged as unfamiliar by group" in run.report_file.read_text()


def test_a_model_without_statistics_predicts_and_says_what_it_lacks(run, manifest, tmp_path, command):
    folder, image = (
        shutil.copytree(run.model_folder, tmp_path / "model"),
        manifest.parent / "scans/0-left.png",
    )
    usage = json.loads((folder / "fairray.json").read_text())
    del usage["familiarity"], usage["reference"]
    (folder / "fairray.json").write_text(json.dumps(usage))
    assert list(fairray.predict(folder, image)) == ["image", "score", "prediction", "problem"]
    assert "answers for any image" in command("predict", folder, image, manifest, status=2)
    assert "train it again with this release" in command("monitor", folder, image.parent, status=2)


def test_the_threshold_is_shown_beside_the_table_and_not_in_it(run, manifest, command):
    threshold, image = run.summary().threshold, manifest.parent / "scans/0-left.png"
    found = fairray.predict(run.path, image)
    assert found.attrs["threshold"] == threshold and list(found) == [
        "image",
        "score",
        "prediction",
        "unfamiliar",
        "problem",
    ]
    said = command("predict", run.path, image, manifest, status=2)
    assert f"'yes' is predicted where the score exceeds {threshold}." in said


def test_a_folder_is_searched_and_no_file_vanishes_silently(run, manifest, tmp_path, command):
    for folder in ("in/.thumbnails", "elsewhere"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "in/deeper").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "in/loop").symlink_to(tmp_path / "in")
    for name in ("=1+1.PNG", "deeper/IM0001", ".thumbnails/a.png", "notes.txt"):
        shutil.copy(manifest.parent / "scans/0-left.png", tmp_path / "in" / name)
    (tmp_path / "in/cut.png").write_bytes((tmp_path / "in/deeper/IM0001").read_bytes()[:200])
    error = command("predict", run.path, "in", "--out", "scores.csv", status=2)
    assert "1 of 3 files have no score, such as in/cut.png" in error and "notes.txt" in error
    table = pd.read_csv("scores.csv")
    assert list(table.image) == ["in/=1+1.PNG", "in/cut.png", "in/deeper/IM0001"]
    assert table.score[0] == pytest.approx(table.score[2])
    assert np.isnan(table.score[1]) and pd.isna(table.prediction[1])
    assert "it exists" in command("predict", run.path, "in", "--out", "scores.csv", status=2)
    assert "no such file" in command("predict", run.path, "absent.png", status=2)
    assert "holds no model" in command("predict", "in", "in", status=2)


@pytest.mark.parametrize("given", [["a", "b.tar", "c.zip"], ["{a,b.tar,c.zip}"], ["*"], ["**"]], ids=str)
def test_archives_and_patterns_give_the_files_own_scores(run, manifest, tmp_path, monkeypatch, given):
    (tmp_path / "in").mkdir()
    monkeypatch.chdir(tmp_path / "in")
    scans, places = sorted((manifest.parent / "scans").iterdir())[:3], ("a", "b.tar", "c.zip")
    for place, scan in zip(places, scans, strict=True):
        write(place, {"top/x.png": scan.read_bytes(), "top/._x.png": b"hidden", "notes.txt": b"no image"})
    found = fairray.predict(run.path, given)
    assert list(found.image) == [f"{place}/top/x.png" for place in places]
    np.testing.assert_allclose(found.score, fairray.predict(run.path, scans).score, atol=1e-6)
    with pytest.raises(UserError, match=r"no folder or archive d\*; check the pattern"):
        fairray.predict(run.path, "d*")


def test_other_prompts_replace_the_models_own_and_its_threshold(run, manifest, command):
    image = manifest.parent / "scans/0-left.png"
    (own,) = json.loads(command("predict", run.model_folder, image, "--json"))
    swapped = ("--prompt", "ill=a scan with a lesion", "--prompt", "well=a healthy scan")
    other = pd.read_csv(io.StringIO(command("predict", run.path, image, *swapped)))
    assert other.score[0] == pytest.approx(1 - own["score"])
    assert other.prediction[0] == ("well" if other.score[0] > 0.5 else "ill")
    assert "needs prompts" in command("predict", "tiny:random", image, status=2)


def test_three_classes_have_a_score_each(make_job, manifest, tmp_path):
    rows = edited_manifest(
        manifest, tmp_path / "rows.csv", lambda rows: rows.assign(disease=np.resize(list("abc"), len(rows)))
    )
    job = make_job(*FROZEN, rows, "data.prompts={a: one, b: [two, both], c: three}", "train.epochs=1")
    judged = predictions(run := fairray.train(job, tmp_path / "run", local=True))[:5]
    found = fairray.predict(run.path, [manifest.parent / name for name in judged.image])
    columns = ["score_a", "score_b", "score_c"]
    np.testing.assert_allclose(found[columns], judged[columns], atol=1e-5)
    assert list(found.prediction) == [name[-1] for name in judged[columns].idxmax(axis=1)]
    assert list(found.prediction) == list(judged.decision)


def test_a_model_that_does_not_give_the_runs_scores_is_withheld(make_job, tmp_path, monkeypatch):
    def save_wrongly(weights, path, save=open_clip_backend.save_file):
        save(weights | {"visual.proj": torch.roll(weights["visual.proj"], 1)}, path)

    job = make_job(*FROZEN, "train.epochs=1")
    # The fault must arise after the rehearsal, which would find it.
    rehearse(job.model)
    with monkeypatch.context() as patch, pytest.raises(RunError, match="withheld"):
        patch.setattr(open_clip_backend, "save_file", save_wrongly)
        fairray.train(job, tmp_path, local=True)
    assert not (tmp_path / "model").exists() and (tmp_path / "predictions.parquet").exists()
    assert fairray.train(job, tmp_path, local=True).model_folder.is_dir()


def test_a_model_from_a_newer_fairray_is_refused(run, tmp_path):
    folder = shutil.copytree(run.model_folder, tmp_path / "model")
    (folder / "fairray.json").write_text('{"format_version": 2}')
    with pytest.raises(UserError, match="newer fairray"):
        fairray.load_model(folder)


def test_scores_are_the_same_whatever_precision_the_program_has_set(run, manifest):
    image = manifest.parent / "scans/0-left.png"
    expected = fairray.predict(run.path, image).score[0]
    products = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
    try:
        products[0].fp32_precision, products[1].fp32_precision = "tf32", "bf16"
        assert fairray.predict(run.path, image).score[0] == expected
        assert [of.fp32_precision for of in products] == ["tf32", "bf16"]
    finally:
        products[0].fp32_precision = products[1].fp32_precision = "none"


def test_a_run_is_private_and_its_weights_are_as_readable_as_the_rest_of_its_model(run):
    assert [path.stat().st_mode & 0o777 for path in (run.path, run.predictions_file)] == [0o700, 0o600]
    assert len({file.stat().st_mode for file in run.model_folder.iterdir()}) == 1
