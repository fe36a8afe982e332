import csv
import json
import shutil

import docx
import pytest
import yaml
from fairlearn.metrics import equalized_odds_difference
from sklearn.metrics import roc_curve

import fairray
from fairray import RunFolder, UserError
from fairray.cli import display
from fairray.experiments.study import arms_of
from fairray.storage.folder import run_of
from tests.report.pages import Page
from tests.report.test_export import holds, tables_of
from tests.support import FROZEN, predictions

STUDY = (*FROZEN, "train.label_loss=3", "train.learning_rate=2e-2", "train.epochs=1", "comparison.seeds=1")
STUDY += ("evaluation.threshold=sensitivity=0.9",)
ODD = "<b>0.5 by sex"
ARMS = {
    "balanced": {"train.sampling": "balanced"},
    ODD: {"fairness.attributes": "sex", "fairness.lambda": 0.5},
}


def with_arms(job, arms):
    return fairray.override_job(job, {"comparison.arms": arms})


@pytest.fixture(scope="module")
def studied(make_job, tmp_path_factory):
    """A plain study, to which the arms are added."""
    folder, job = RunFolder(tmp_path_factory.mktemp("arms") / "study"), make_job(*STUDY)
    plain = fairray.study(job, folder.path, local=True)
    before = {run: run.summary() for run in folder.children()}
    return folder, fairray.study(with_arms(job, ARMS), folder.path, local=True), plain, before


def test_added_arms_repeat_no_run_and_the_candidate_is_judged_again(studied):
    folder, result, plain, before = studied
    assert len(before) == 2 and {run: run.summary() for run in before} == before
    assert len(folder.children()) == 4 and not {"arms", "comparisons"} & set(plain.to_dict())
    assert [of.comparisons for of in (result, *result.arms.values())] == [3, 3, 3]
    assert result.change.auc == plain.change.auc and result.change.groups == plain.change.groups
    (low, high), (plain_low, plain_high) = (of.change.auc_interval for of in (result, plain))
    assert low < plain_low and plain_high < high and "allowing for 3 comparisons" in result.reason


def test_each_arm_has_its_settings_and_is_judged_on_the_jobs_terms_against_one_control(studied):
    folder, result, _, _ = studied
    arm, run = result.arms[ODD], folder.child("arm-b-0-5-by-sex/seed-0")
    assert run.job().fairness.attributes == {"sex": 1} and arm.settings["fairness.lambda"] == 0.5
    assert arm.attribute == "clinic" and arm.control == result.control
    rows = predictions(run).query("split == 'test'")
    assert arm.candidate.gap == pytest.approx(
        equalized_odds_difference(
            rows.label == "yes", rows.score > run.summary().threshold, sensitive_features=rows.clinic
        )
    )
    assert arm.model == str(run.model_folder) and folder.comparison().arms[ODD].change == arm.change


def test_the_terminal_the_page_and_mlflow_have_the_same_table(studied, capsys):
    folder, result, _, _ = studied
    display.comparison(result)
    lines, page = capsys.readouterr().out.splitlines(), Page(folder.report_file)
    record = fairray.show_run(str(folder.path))
    for name, arm in {"the job": result, **result.arms}.items():
        auc, low = f"{100 * arm.candidate.auc:.1f}", f"{100 * arm.change.auc_interval[0]:+.1f} to"
        (row,) = (number for number, line in enumerate(lines) if line.startswith(f"{name}  "))
        assert auc in lines[row] and low in lines[row] and arm.verdict in lines[row]
        assert f"{name}: {arm.verdict}" in page.text and low in page.text and name in page.drawn
    assert "b" not in page.tags and 'href="comparison-b-0-5-by-sex.html"' in page.source
    assert result.arms[ODD].reason in Page(folder.path / "comparison-b-0-5-by-sex.html").text
    assert record["comparison/test/arms/balanced/change/auc"] == result.arms["balanced"].change.auc
    assert record["comparison/test/change/auc_low"] == result.change.auc_interval[0]
    assert record["verdict.balanced"] == result.arms["balanced"].verdict
    assert len(record["children"]) == 4 and "comparison-balanced.html" in record["artifacts"]


def test_each_arm_reaches_the_stated_rate_on_its_own_validation_rows(studied):
    runs = studied[0].children()
    for run in runs:
        rows = predictions(run).query("split == 'validation'")
        ill, selected = rows.label == "yes", rows.score > run.summary().threshold
        false, true, _ = roc_curve(ill, rows.score, drop_intermediate=False)
        assert selected[ill].mean() >= 0.9
        assert selected[~ill].mean() == pytest.approx(false[true >= 0.9].min())
    assert len({run.summary().threshold for run in runs}) == len(runs)


def test_the_export_has_the_table_of_arms_and_leaves_the_study_as_it_was(studied, command, tmp_path):
    folder, out = studied[0], tmp_path / "paper"
    before = {file: file.read_bytes() for file in folder.own_files()}
    command("report", folder.path, "--export", out)
    assert {file: file.read_bytes() for file in folder.own_files()} == before
    stored = json.loads(folder.comparison_file.read_text())
    arms = {"Candidate": stored, **stored["arms"]}
    control, *rows = csv.DictReader((out / "tables/arms.csv").read_text("utf-8-sig").splitlines())
    assert [row["Arm"] for row in rows] == list(arms)
    for key, column, change in (
        ("gap", "Error-rate gap by clinic", "Change in the gap"),
        ("auc", "AUC", "Change in AUC"),
        ("balanced_accuracy", "Balanced accuracy", "Change in balanced accuracy"),
    ):
        assert holds(control, column, stored["control"], key) and not control[change]
        for row, arm in zip(rows, arms.values(), strict=True):
            assert holds(row, column, arm["candidate"], key) and holds(row, change, arm["change"], key)
            assert float(row["Chance limit"]) == arm["candidate"]["gap_floor"]["p95"]
            assert row["Verdict"].startswith(f"{arm['verdict']} (one seed)")
    word = docx.Document(out / "report.docx")
    assert ODD in {row.cells[0].text for table in word.tables for row in table.rows}
    assert r"\textless{}b\textgreater{}0.5 by sex &" in (out / "tables/arms.tex").read_text()
    text = (out / "methods.txt").read_text()
    assert all(arm["reason"] in text for arm in arms.values()) and (out / "plots/01-arms.pdf").exists()
    assert '"balanced" was the candidate with other settings (train.sampling: balanced)' in text
    assert "To allow for 3 comparisons" in text and "sensitivity of at least 90%" in text


def test_the_export_has_each_arms_settings_and_threshold_and_needs_its_runs(studied, tmp_path):
    folder = RunFolder(shutil.copytree(studied[0].path, tmp_path / "study"))
    tables, run = tables_of(folder.path)[0], folder.child("arm-b-0-5-by-sex/seed-0")
    strengths = next(row for row in tables["settings"] if row["Key"] == "fairness.lambda")
    assert [strengths[arm] for arm in ("Control", "Candidate", ODD)] == ["0.0", "1.0", "0.5"]
    assert float(tables["thresholds"][-1]["Threshold"]) == run.summary().threshold
    shutil.rmtree(run.path)
    with pytest.raises(UserError, match="lacks the runs"):
        tables_of(folder.path)


def test_an_arms_runs_are_sent_to_storage_as_runs_of_their_own(studied):
    assert run_of("arm-balanced/seed-0/job.yaml") == "arm-balanced/seed-0/"
    assert {file.parent for file in studied[0].own_files()} == {studied[0].path, studied[0].public_copy.path}


@pytest.mark.parametrize(
    ("arms", "message"),
    [
        (None, "has judged the arm 'balanced'"),
        ({"balanced": ARMS["balanced"]}, "has judged the arm '<b>"),
        (ARMS | {"balanced": {"train.group_dro": 1}}, "'balanced' was begun with train.sampling"),
        (ARMS | {"x": {"data.prompts": {"no": "a", "yes": "b", "maybe": "c"}}}, "'x' cannot be trained"),
    ],
)
def test_a_judged_arm_stays_and_a_refusal_changes_nothing(studied, make_job, tmp_path, arms, message):
    folder = RunFolder(shutil.copytree(studied[0].path, tmp_path / "study"))
    with pytest.raises(UserError, match=message):
        fairray.study(with_arms(make_job(*STUDY), arms), folder.path, local=True)
    assert folder.summary() == studied[0].summary() and len(folder.children()) == 4


@pytest.mark.parametrize(
    ("arms", "message"),
    [
        *(
            ({"a": {key: 1}}, f"cannot set {key}")
            for key in (
                *("data.split_seed", "data.label.column", "data.where", "train.seed", "fairness"),
                *("comparison.margin", "evaluation.threshold", "evaluation.test", "evaluation.resamples"),
            )
        ),
        ({"Control": {}}, "too like 'control'"),
        ({"a b": {}, "A-b": {}}, "too like 'a b'"),
        ({"../": {}}, "in letters or digits"),
        ({"a": {"train.epoch": 1}}, "'a' cannot be trained.*did you mean epochs"),
        ({"a": {"fairness.lambda": 1}}, "'a' trains just what 'the job' does"),
    ],
)
def test_check_refuses_an_arm_that_cannot_be_compared(make_job, arms, message):
    with pytest.raises(UserError, match=message):
        fairray.check(with_arms(make_job(), arms))


def test_check_asks_for_five_seeds_only_with_arms(make_job):
    job = make_job("comparison.seeds=3")
    plain, armed = (" ".join(fairray.check(of)["warnings"]) for of in (job, with_arms(job, ARMS)))
    assert "seeds" not in plain and "take 5 seeds" in armed


def test_an_arms_weights_lie_beside_the_job_file_and_set_changes_one_key(job_file, tmp_path):
    tree = yaml.safe_load(job_file.read_text()) | {
        "comparison": {"arms": {"a": {"model.pretrained": "a.pt"}}}
    }
    (tmp_path / "job.yaml").write_text(json.dumps(tree))
    arm = arms_of(fairray.load_job(tmp_path / "job.yaml", ["comparison.arms.a.train.epochs=7"]))["a"]
    assert (arm.model.pretrained, arm.train.epochs) == (str(tmp_path / "a.pt"), 7)
