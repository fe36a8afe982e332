"""A study's model in use: found by its folder, watched, adapted, and its mistakes shown."""

import base64
import io
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from playwright.sync_api import sync_playwright
from sklearn.metrics import recall_score, roc_auc_score

import fairray
from fairray import RunFolder, UserError
from fairray.config import dump_job
from fairray.data.demo import write_simulated_data
from fairray.tracking.client import import_mlflow
from tests.report.test_browser import OFFLINE
from tests.support import predictions, require_tool, with_findings

pytestmark = pytest.mark.slow
REFIT = ("train.epochs=0", "fairness.method=refit", "fairness.lambda=3", "comparison.seeds=1")
ATTACK = "<script>alert(1)</script>"


@pytest.fixture(scope="module")
def study(make_job, tmp_path_factory):
    job, path = make_job(*REFIT, "requirements.sensitivity=0.7"), tmp_path_factory.mktemp("study")
    fairray.study(job, path, folds=2, local=True)
    return RunFolder(path)


@pytest.fixture(scope="module")
def month(tmp_path_factory):
    """New patients of the same clinics."""
    return write_simulated_data(tmp_path_factory.mktemp("month"), patients=100, seed=5)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A site whose camera is darker, and prints a bar."""
    manifest = write_simulated_data(tmp_path_factory.mktemp("site"), patients=200, seed=6)
    for file in manifest.parent.glob("scans/*.png"):
        levels = 0.6 * np.asarray(Image.open(file))
        levels[:4] = 120
        Image.fromarray(levels.astype(np.uint8)).save(file)
    return manifest


def edited(manifest, name, edit):
    edit(pd.read_csv(manifest)).to_csv(path := manifest.with_name(name), index=False)
    return path


def sent_to_mlflow(folder):
    client = import_mlflow().MlflowClient()
    run = client.get_run(json.loads(folder.tracking_file.read_text())["run_id"])
    files = [
        client.download_artifacts(run.info.run_id, of.path) for of in client.list_artifacts(run.info.run_id)
    ]
    return run.data, {Path(file).name: Path(file).read_text() for file in files}


def test_a_studys_folder_stands_for_its_final_model(study, month, tmp_path):
    scans = sorted(month.parent.glob("scans/*"))[:3]
    final = fairray.predict(study.path / "final/candidate", scans)
    pd.testing.assert_frame_equal(fairray.predict(study.path, scans), final)
    assert not final.score.equals(fairray.predict(study.path / "final/control", scans).score)
    registered = import_mlflow().pyfunc.load_model(fairray.register(study.path, "of-a-study"))
    served = registered.predict(pd.DataFrame({"image": [scan.read_bytes() for scan in scans]}))
    np.testing.assert_allclose(served.score, final.score)
    (unfinished := RunFolder(shutil.copytree(study.path, tmp_path / "copy"))).update_summary(
        status="interrupted"
    )
    with pytest.raises(UserError, match="no model to hand over; finish it"):
        fairray.predict(unfinished.path, scans)


def test_each_fold_records_its_own_decisions_and_the_study_the_share_flagged(study):
    folds = [study.child(f"candidate/seed-0-fold-{number}") for number in (1, 2)]
    assert folds[0].summary().threshold != folds[1].summary().threshold
    for fold in folds:
        rows = predictions(fold)
        assert list(rows.decision == "yes") == list(rows.score > fold.summary().threshold)
    shares = pd.concat(map(predictions, folds)).query("split == 'test'").groupby("clinic").unfamiliar.mean()
    groups = study.comparison().candidate.groups
    assert {name: of.unfamiliar for name, of in groups.items()} == pytest.approx(shares.to_dict())
    assert "Images flagged as unfamiliar by group" in study.report_file.read_text()


def test_a_month_like_the_study_raises_no_alarm_and_is_recorded(study, month, command, tmp_path):
    found = fairray.Monitoring(
        **json.loads(command("monitor", study.path, month, "--out", "march", "--json"))
    )
    rows = pd.read_csv(month)
    scored = fairray.predict(study.path, [month.parent / name for name in rows.image])
    assert not found.alarm and found.count == len(rows)
    assert found.audit.auc == pytest.approx(roc_auc_score(rows.disease == "yes", scored.score))
    assert [(of.metric, of.bound) for of in found.audit.requirements] == [("sensitivity", 0.7)]
    means = {of.group: of.value for of in found.shifts if (of.attribute, of.measure) == ("clinic", "score")}
    assert means == pytest.approx(scored.score.groupby(rows.clinic).mean().to_dict(), abs=1e-5)
    data, files = sent_to_mlflow(RunFolder(tmp_path / "march"))
    assert data.metrics["monitoring/alarm"] == 0 and "No alarm" in files["report.html"]
    assert data.metrics["monitoring/clinic/rural/score/yes/value"] == pytest.approx(means["rural"])
    assert "No alarm" in command("runs", "show", "march")


def test_another_camera_raises_an_alarm_from_images_alone(study, site, month, command):
    model = study.path / "final/candidate/model"
    assert "No alarm." in command("monitor", model, month.parent / "scans")
    command("monitor", model, site.parent / "scans", "--out", "dark", status=3)
    found = RunFolder(Path("dark")).monitoring()
    assert "embeddings moved overall" in found.reasons[0] and "There are no labels" in found.notes[0]
    assert "only a run's or a study's folder knows" in command("monitor", model, site, status=2)


def test_wrong_answers_on_the_same_images_raise_an_alarm_only_with_labels(study, month, tmp_path):
    swapped = edited(month, "swapped.csv", lambda rows: rows.assign(disease=rows.disease[::-1].to_numpy()))
    reasons = " ".join(fairray.monitor(study.path, swapped, tmp_path / "a").reasons)
    assert "The AUC fell" in reasons and "Beyond chance" not in reasons
    all_ill = edited(month, "ill.csv", lambda rows: rows.assign(disease="yes")[["image", "disease", "sex"]])
    found = fairray.monitor(study.path, all_ill, tmp_path / "b", overrides=["requirements.sensitivity=0.95"])
    assert found.reasons[0].startswith("Requirement missed: sensitivity of 95%")
    assert any(note.startswith("The AUC was not checked") for note in found.notes)
    for name, columns in {"groups": ["image", "clinic"], "labels": ["image", "disease"]}.items():
        table = edited(month, "part.csv", lambda rows, columns=columns: rows[columns])
        found = fairray.monitor(study.path, table, tmp_path / name)
        assert not found.alarm and bool(found.audit) == (name == "labels") and "'patient'" in found.notes[0]
        assert {of.attribute for of in found.shifts} == {"", *["clinic"] * (name == "groups")}


def test_blank_images_count_as_unfamiliar_and_a_copied_model_may_have_seen_any(
    study, month, tmp_path, monkeypatch
):
    monkeypatch.setattr(
        "fairray.evaluation.familiarity.Familiarity.flags", lambda self, read: read[:, 0].isnan()
    )
    folder = shutil.copytree(month.parent / "scans", tmp_path / "scans")
    for number in range(50):
        Image.new("L", (32, 32 + number)).save(folder / f"black-{number}.png")
    model = shutil.copytree(study.path / "final/candidate/model", tmp_path / "copy")
    found = fairray.monitor(model, folder, tmp_path / "out")
    assert [of.value for of in found.shifts if of.measure == "unfamiliar"] == [pytest.approx(50 / 250)]
    assert "learnt from these images is unknown" in found.notes[0]


def test_no_image_vanishes_and_none_that_the_model_learnt_from_counts(study, month, manifest, tmp_path):
    folder = shutil.copytree(month.parent / "scans", tmp_path / "scans")
    (folder / "cut.png").write_bytes(b"not an image")
    shutil.copy(manifest.parent / "scans/0-left.png", folder / "old.png")
    found = fairray.monitor(study.path, folder, tmp_path / "out")
    assert found.count == 200 and sorted(found.skipped.values()) == [1, 1]
    assert found.alarm and "could not be read: 1" in found.reasons[0]
    with pytest.raises(UserError, match=r"0 new subjects \(400 skipped"):
        fairray.monitor(study.path, manifest, tmp_path / "again")


def test_folders_whose_images_share_their_names_are_all_monitored(study, month, tmp_path):
    scans = sorted(month.with_name("scans").iterdir())[:60]
    for number, scan in enumerate(scans):
        (week := tmp_path / f"week-{number // 30}").mkdir(exist_ok=True)
        shutil.copy(scan, week / f"{number % 30}{scan.suffix}")
    assert fairray.monitor(study.path, tmp_path / "week-*", tmp_path / "out").count == 60


def test_a_small_group_reaches_neither_mlflow_nor_the_model(study, month, make_job, manifest, tmp_path):
    def rare(rows):
        return rows.assign(clinic=rows.clinic.mask(rows.patient < 2, "island").replace("rural", ATTACK))

    found = fairray.monitor(study.path, edited(month, "rare.csv", rare), tmp_path / "out")
    assert "island" in {of.group for of in found.shifts}
    data, files = sent_to_mlflow(folder := RunFolder(tmp_path / "out"))
    assert "island" not in str(data) + str(files) and data.metrics["monitoring/count"] == 196
    assert "&lt;script&gt;" in files["report.html"] and ATTACK not in folder.report_file.read_text()

    job = make_job(*REFIT, f"data.manifest={edited(manifest, tmp_path.name + '.csv', rare)}")
    run = fairray.train(job, tmp_path / "run", local=True)
    stored = (run.model_folder / "fairray.json").read_text()
    everyone, *groups = json.loads(stored)["reference"]["groups"]
    # Or the island's mean embedding could be had by subtraction.
    assert everyone["count"] == sum(of["count"] for of in groups if of["attribute"] == "clinic")
    assert "island" not in stored


def test_adapting_mends_a_new_site_and_is_judged_on_its_other_rows(study, site, make_job, command, tmp_path):
    job = make_job(f"data.manifest={site}", f"data.images={site.parent}")
    (tmp_path / "site.yaml").write_text(dump_job(job))
    assert "fit on some" in command("adapt", study.path, "site.yaml", "--rows", 400, status=2)
    printed = command("adapt", study.path, "site.yaml", "--rows", 100, "--out", "adapted")
    assert "fitted again on 100 other rows" in printed and "Adapting took the AUC from" in printed
    folder = RunFolder(tmp_path / "adapted")
    before, after = (predictions(folder.child(f"{arm}/seed-0")) for arm in ("control", "candidate"))
    fitted, judged = (after[after.split == split] for split in ("validation", "test"))
    assert len(fitted) + len(judged) == 400 and not {*fitted.subject} & {*judged.subject}
    comparison, files = folder.comparison(), [site.parent / name for name in judged.image]
    assert comparison.count == len(judged) and comparison.change.estimate("balanced_accuracy").is_above(0)
    assert comparison.candidate.sensitivity == pytest.approx(
        recall_score(judged.label, judged.decision, pos_label="yes")
    )
    assert comparison.requirements and comparison.candidate.unfamiliar < 0.1 < comparison.control.unfamiliar
    np.testing.assert_allclose(fairray.predict(folder.path, files).score, judged.score, atol=1e-4)
    np.testing.assert_allclose(
        fairray.predict(study.path, files).score, before.score[judged.index], atol=1e-4
    )
    weights = [of.handed_over().model_folder / "open_clip_model.safetensors" for of in (study, folder)]
    assert weights[0].read_bytes() == weights[1].read_bytes()
    assert fairray.monitor(folder.path, site, tmp_path / "month").count == len(judged)


def test_a_model_adapted_on_too_few_subjects_to_describe_keeps_its_flag(study, site, make_job, tmp_path):
    job = make_job(f"data.manifest={site}", f"data.images={site.parent}")
    fairray.adapt(study.path, job, tmp_path / "adapted", rows=24)
    before, after = (predictions(tmp_path / f"adapted/{arm}/seed-0") for arm in ("control", "candidate"))
    assert after[after.split == "validation"].subject.nunique() < 20
    assert before.unfamiliar.any() and after.unfamiliar.equals(before.unfamiliar)


def test_the_judged_rows_labels_have_no_part_in_an_adaptation(make_job, manifest, site, tmp_path):
    """With findings, which share the probes that each adds its own to."""
    run = fairray.train(make_job(*REFIT, *with_findings(manifest, tmp_path)), tmp_path / "run", local=True)
    job = make_job(*with_findings(site, tmp_path), f"data.images={site.parent}")
    fairray.adapt(run.path, job, tmp_path / "a")
    first, rows = predictions(tmp_path / "a/candidate/seed-0"), pd.read_csv(job.data.manifest)
    rows.assign(tint=rows.tint.mask(first.split == "test", 1 - rows.tint)).to_csv(
        job.data.manifest, index=False
    )
    fairray.adapt(run.path, job, tmp_path / "b")
    columns = ["score_lesion", "score_<b>tint", "decision"]
    pd.testing.assert_frame_equal(predictions(tmp_path / "b/candidate/seed-0")[columns], first[columns])
    assert "Missed cases: &lt;b&gt;tint" in fairray.show_mistakes(tmp_path / "b").read_text()
    with pytest.raises(UserError, match="give the job the same label or findings"):
        fairray.adapt(run.path, make_job(), tmp_path / "c")


def test_the_page_of_mistakes_shows_the_worst_and_stays_private(study, manifest, site, command, tmp_path):
    command("mistakes", study.path)
    page = study.mistakes_file.read_text()
    sections = {part.partition(":")[0]: part for part in re.split(r'<h2 id="part-\d+">', page)[1:]}
    arms = {
        arm: pd.concat(
            predictions(fold).query("split == 'test'").assign(threshold=fold.summary().threshold)
            for fold in (study.child(f"{arm}/seed-0-fold-{number}") for number in (1, 2))
        ).set_index("image")
        for arm in ("control", "candidate")
    }
    rows = arms["candidate"]
    alarms = rows.query("label == 'no' and decision == 'yes' and clinic == 'rural'")
    worst = (alarms.score / (1 - alarms.score) * (1 - alarms.threshold) / alarms.threshold).idxmax()
    picture, name = re.search(r'base64,([^"]*)" alt="([^"]*)"', sections["False alarms"]).groups()
    assert name == worst and f"{len(alarms)} of " in sections["False alarms"]
    shown = np.asarray(Image.open(io.BytesIO(base64.b64decode(picture))), float)
    assert np.abs(shown - Image.open(manifest.parent / worst)).mean() < 8
    changed = set(rows.index[rows.decision != arms["control"].decision])
    listed = {
        name
        for title, part in sections.items()
        if "only" in title or "alone" in title
        for name in re.findall('alt="([^"]*)"', part)
    }
    assert listed and listed <= changed

    assert study.mistakes_file.stat().st_mode & 0o777 == 0o600
    fairray.sync_run(study.path, f"sqlite:///{tmp_path}/other.db")
    left = [file for file in tmp_path.rglob("*") if file.is_file()]
    assert "report.html" in {file.name for file in left}
    assert not [file for file in left if worst.encode() in file.read_bytes()]
    assert "not the images that" in command(
        "mistakes", study.path, "--set", f"data.images={site.parent}", status=2
    )


def test_both_pages_load_nothing_else_and_fit_a_phone(study, site, tmp_path):
    pages = fairray.show_mistakes(study.path), Path(fairray.monitor(study.path, site, tmp_path).report)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=require_tool("chromium"), args=OFFLINE)
        page, requests = browser.new_page(viewport={"width": 390, "height": 800}, offline=True), []
        page.on("request", lambda request: requests.append(request.url))
        for file, has_images in zip(pages, (True, False), strict=True):
            page.goto(file.as_uri())
            assert page.evaluate("document.documentElement.scrollWidth") <= 390
            assert set(page.evaluate("[...document.images].map(of => of.naturalWidth)")) == {
                *[32] * has_images
            }
        assert page.locator(".verdict h2").inner_text() == "Alarm"
    assert [url for url in requests if not url.startswith("data:")] == [file.as_uri() for file in pages]
