import io
import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from fairlearn.metrics import equalized_odds_difference
from sklearn.metrics import roc_auc_score

from tests.support import FROZEN, edited_manifest, sets

AUDIT = ("--label", "ill", "--score", "risk", "--attribute", "site")


@pytest.fixture
def table(tmp_path):
    random = np.random.default_rng(0)
    ill = random.integers(0, 2, 300)
    risk = np.clip(0.35 + 0.3 * ill + random.normal(0, 0.2, 300), 0, 1).round(2)
    rows = pd.DataFrame(
        {
            "ill": ill,
            "risk": risk,
            "site": random.choice(["[red]a", "b"], 300),
            "age": random.integers(20, 80, 300),
        }
    )
    rows.to_csv(tmp_path / "table.csv", index=False)
    return rows


def test_help_loads_no_heavy_package():
    program = (
        "import sys, fairray.cli; fairray.cli.app(['--help'], standalone_mode=False); print(*sys.modules)"
    )
    loaded = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "fairray.cli" in loaded and not {"torch", "ray", "mlflow", "pandas"} & set(loaded)


def test_check_counts_rows_as_json_and_as_a_table(command, job_file):
    found = json.loads(command("check", job_file, "--json"))
    assert found["rows"] == sum(found["labels"].values()) == sum(found["attributes"]["sex"].values()) == 400
    assert "rural" in command("check", job_file)


def test_init_then_check_then_clear_the_cache(command, manifest, monkeypatch, tmp_path):
    monkeypatch.setenv("FAIRRAY_CACHE", str(tmp_path / "cache"))
    assert "fairray check job.yaml" in command("init", manifest)
    assert "between any two groups" in command("check", "job.yaml")
    assert json.loads(command("cache", "list", "--json"))["kinds"]["surveys"]["entries"] == 1
    assert "Freed" in command("cache", "clear") and not list(tmp_path.glob("cache/*/*.arrow"))


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("fairness.lamda=1", "did you mean lambda"),
        ("fairness.epsilon=0", "greater than 0"),
        ("data.text=notes", "no column 'notes'"),
        ("data.image=other/{image}", "no such image"),
        ("data.manifest=absent.csv", "cannot read the table"),
        ("cluster.workers=60", "room for 2"),
        ("model.name=ViT-X", "open_clip has no"),
        ("lambda", "write key.path=value"),
    ],
)
def test_a_mistake_ends_with_status_2_and_one_message(
    command, job_file, tmp_path, monkeypatch, setting, message
):
    monkeypatch.setattr("fairray.cluster.executor.usable_cores", lambda: 2)
    error = command("train", job_file, "--set", setting, status=2)
    assert message in error.splitlines()[-1] and not (tmp_path / "runs").exists()


def test_audit_agrees_with_scikit_learn_and_fairlearn(command, table):
    found = json.loads(
        command("audit", "table.csv", *AUDIT, "age", "--bins", "age=50", "--threshold", 0.4, "--json")
    )
    assert found["auc"] == pytest.approx(roc_auc_score(table.ill, table.risk), abs=1e-9)
    for name, groups in (("site", table.site), ("age", table.age >= 50)):
        expected = equalized_odds_difference(table.ill, table.risk > 0.4, sensitive_features=groups)
        assert found["attributes"][name]["eodds"] == pytest.approx(expected, abs=1e-9)
    assert "[red]a" in command("audit", "table.csv", *AUDIT)


@pytest.mark.parametrize(
    ("words", "options"),
    [
        (["No", "Yes"], []),
        (["FALSE", "TRUE"], []),
        (["-1", "1"], []),
        (["0.0", "1.0"], []),
        (["well", "sick"], ["--positive", "sick"]),
    ],
)
def test_audit_finds_the_positive_class(command, table, words, options):
    table.assign(ill=np.array(words)[table.ill]).to_csv("table.csv", index=False)
    found = json.loads(command("audit", "table.csv", *AUDIT, *options, "--resamples", 0, "--json"))
    assert found["auc"] == pytest.approx(roc_auc_score(table.ill, table.risk))


@pytest.mark.parametrize(
    ("column", "values", "message"),
    [
        ("ill", ["well", "sick"], "--positive"),
        ("ill", ["no", "yes", "yse"], "correct the labels"),
        ("ill", ["1"], "only the class"),
        ("risk", ["0.5", ""], "not a number"),
    ],
)
def test_audit_guesses_nothing(command, table, column, values, message):
    table.assign(**{column: np.resize(values, len(table))}).to_csv("table.csv", index=False)
    assert message in command("audit", "table.csv", *AUDIT, status=2)


def check_the_records_for_a_reader(command, studied, metrics):
    """`metrics` are those of the candidate's first seed."""
    story, gap = ("--experiment", "story"), metrics["attributes"]["clinic"]["eodds"]
    listed = command("runs", "list", *story)
    (line,) = (line for line in listed.splitlines() if " small " in line and "against" not in line)
    pair = f"{100 * studied['control']['gap']:.1f} to {100 * studied['candidate']['gap']:.1f}"
    assert studied["verdict"] in line and pair in line and "--all adds the 4 runs" in listed
    (line,) = (
        line for line in command("runs", "list", *story, "--all").splitlines() if "date, seed 0" in line
    )
    assert line.split()[-4:] == ["test", "1", f"{100 * gap:.1f}", f"{100 * metrics['auc']:.1f}"]

    shown = command("runs", "show", "study")
    assert studied["reason"] in shown and len(shown.splitlines()) < 30
    assert "comparison/test/change/gap_low" in command("runs", "show", "study", "--all")

    wide, brief, long = (
        pd.read_csv(io.StringIO(command("runs", "export", *story, *layout))).set_index("name")
        for layout in ([], ["--brief"], ["--long"])
    )
    assert brief.gap["small candidate, seed 0"] == pytest.approx(gap)
    change = brief.loc["small", ["gap_change_low", "gap_change_high"]].tolist()
    assert change == pytest.approx(studied["change"]["gap_interval"])
    own = long.loc["small candidate, seed 0"].set_index("key")
    assert own.loc["test/auc", ["low", "high"]].tolist() == pytest.approx(metrics["auc_interval"])
    assert long.value.count() + long.low.count() + long.high.count() == wide.drop(columns="id").count().sum()


@pytest.mark.slow
def test_study_compare_audit_and_the_records_tell_one_story(command, job_file, manifest, tmp_path):
    settings = sets(
        *FROZEN,
        "train.label_loss=3",
        "train.learning_rate=2e-2",
        "comparison.seeds=2",
        "tracking.experiment=story",
    )
    studied = json.loads(command("study", job_file, "--local", "--out", "study", *settings, "--json"))
    compared = json.loads(
        command("compare", "study/control", "study/candidate/seed-0,study/candidate/seed-1", "--json")
    )
    assert studied["seeds"] == [0, 1] and studied | {"report": ""} == compared | {
        "report": "",
        "model": str(tmp_path / "study/candidate/seed-0/model"),
        "model_rows": studied["model_rows"],
    }
    assert "240 rows trained it, and 80 others" in studied["model_rows"]
    assert f"Verdict: {studied['verdict']}" in command("compare", "study/control", "study/candidate")

    run = tmp_path / "study/candidate/seed-0"
    metrics = json.loads((run / "metrics.json").read_text())["test"]
    options = (
        "--label",
        "label",
        "--score",
        "score",
        "--attribute",
        "clinic",
        "--subject",
        "subject",
        "--resamples",
        100,
    )
    audited = json.loads(
        command(
            "audit",
            run / "predictions.parquet",
            *options,
            "--where",
            "split=test",
            "--threshold",
            metrics["threshold"],
            "--json",
        )
    )
    for key in ("eodds", "eodds_interval", "eodds_floor", "es_auc"):
        assert audited["attributes"]["clinic"][key] == metrics["attributes"]["clinic"][key]

    listed = json.loads(command("runs", "list", "--experiment", "story", "--json"))
    assert sorted(row["kind"] for row in listed) == ["comparison", "run", "run", "run", "run", "study"]
    assert "report.html" in json.loads(command("runs", "show", "study", "--json"))["artifacts"]
    assert "small candidate, seed 1" in command("runs", "list", "--sort", "validation/auc")
    command("runs", "export", "runs.csv", "--experiment", "story")
    assert len(pd.read_csv("runs.csv")) == 6 and "choose another name" in command(
        "runs", "export", "runs.csv", status=2
    )

    check_the_records_for_a_reader(command, studied, metrics)

    fewer = edited_manifest(manifest, tmp_path / "rows.csv", lambda rows: rows[:-40])
    command("train", job_file, "--local", "--out", "other", *settings, "--set", fewer)
    assert "different rows" in command("compare", "other", run, status=2)
    assert json.loads(command("evaluate", run, job_file, "--json"))["test"]["auc"] == pytest.approx(
        metrics["auc"]
    )
