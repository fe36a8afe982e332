import json
import shutil

import numpy as np
import pandas as pd
import pytest

import fairray
from fairray import UserError
from tests.data.hospital import cycle, table
from tests.support import train_briefly

OPTIONS = {"label": "ill", "score": "risk", "attributes": ["sex"], "resamples": 0}
REFIT = ("train.epochs=0", "fairness.method=refit", "fairness.lambda=0")
FLAGS = ["--label", "ill", "--score", "risk", "--resamples", 0, "--json"]


def scores(folder, **columns):
    usual = {"ill": cycle("01"), "risk": [row / 60 for row in range(60)], "sex": cycle("FFM")}
    return table(folder / "scores.csv", **usual | columns)


@pytest.fixture
def said(monkeypatch):
    messages = []
    monkeypatch.setattr("logging.Logger.warning", lambda logger, message: messages.append(message))
    return messages


@pytest.mark.parametrize(
    ("cells", "meanings", "counts"),
    [
        (["1.0", "-1.0", ""], {"uncertain": "left_out", "unmentioned": "negative"}, [20, 20]),
        (["1.0", "-1.0", ""], {"uncertain": "negative", "unmentioned": "left_out"}, [20, 20]),
        (["1", "0", "-1", ""], {"uncertain": "positive", "unmentioned": "negative"}, [30, 30]),
        (["1", "-1", "NA"], {"uncertain": "left_out", "unmentioned": "negative"}, [20, 20]),
        (["yes", "", ""], {"unmentioned": "negative"}, [40, 20]),
    ],
)
def test_audit_asks_what_marks_mean_and_then_counts_so(tmp_path, cells, meanings, counts):
    path = scores(tmp_path, ill=cycle(cells))
    with pytest.raises(UserError, match="--unmentioned what"):
        fairray.audit(path, **OPTIONS)
    if "uncertain" in meanings:
        with pytest.raises(UserError, match="--uncertain what"):
            fairray.audit(path, **OPTIONS, unmentioned="negative")
    assert list(fairray.audit(path, **OPTIONS, **meanings).labels.values()) == counts


def test_audit_takes_missing_values_maps_and_bins_in_their_order(tmp_path, command):
    races = cycle(["White, other", "Korean", "Chinese", "UNK", "Black", "declined"])
    path = scores(tmp_path, ill=cycle(["mel", "nv", "bcc", "nv"]), race=races, age=cycle([5, 100, 999, 20]))
    flags = ["--attribute", "race", "age", "--bins", "age=10,90", "--positive", "malignant"]
    flags += ["--missing", "UNK", "--missing", "declined", "--missing", 999]
    for entry in [
        'race:White="White, other"',
        "race:Asian=Korean,Chinese",
        "ill:malignant=mel,bcc",
        "ill:benign=nv",
    ]:
        flags += ["--map", entry]
    assert "('Black')" in command("audit", path, *FLAGS, *flags, status=2)
    found = json.loads(command("audit", path, *FLAGS, *flags, "--map", "race:Black=black"))
    race, age = (
        [(name, of["count"]) for name, of in by["groups"].items()] for by in found["attributes"].values()
    )
    assert race == [("White", 10), ("Asian", 20), ("Black", 10)]
    assert age == [("<10", 15), ("10 to <90", 15), ("90+", 15)]
    assert found["labels"] == {"benign": 30, "malignant": 30}


def test_a_runs_own_predictions_give_the_runs_own_figures(make_job, tmp_path, said):
    bins = "data.attributes={clinic: clinic, number: {column: patient, bins: [50, 100]}}"
    run = train_briefly(make_job(*REFIT, "data.positive=no", bins), tmp_path / "run")
    said.clear()
    options = {"label": "label", "score": "score", "attributes": ["clinic", "number"], "resamples": 0}
    found, stored = fairray.audit(run.predictions_file, **options), run.metrics()
    assert found.split == "test" and found.threshold == run.summary().threshold != 0.5
    for split, own in found.splits.items():
        for key in ("count", "subjects", "sensitivity", "auc"):
            assert getattr(own, key) == getattr(stored[split], key)
        assert own.attributes["number"].eodds == stored[split].attributes["number"].eodds
        assert list(own.attributes["number"].groups) == ["<50", "50 to <100", "100+"]
    assert found.sensitivity == stored["test"].sensitivity > 0.5 and not said
    chosen = fairray.audit(run.path, **options, where={"split": "validation"}, threshold=0.25)
    assert (chosen.split, chosen.count, chosen.threshold) == ("validation", stored["validation"].count, 0.25)

    copy = shutil.copy(run.predictions_file, tmp_path)
    with pytest.raises(fairray.UserError, match="threshold is not known"):
        fairray.audit(copy, **options)
    assert fairray.audit(copy, **options, threshold=0.5).count == stored["test"].count
    assert "Only the test rows" in said[0] and "Column subject looks like" in said[1]


def test_a_patient_that_nobody_named_is_resampled_as_one(tmp_path, said):
    random = np.random.default_rng(0)
    patients = pd.DataFrame({"ill": random.integers(0, 2, 60), "sex": random.choice(["F", "M"], 60)})
    patients = patients.assign(chart=[f"c{900 + number}" for number in range(60)])
    rows = patients.assign(risk=(random.random(60) + 0.3 * patients.ill) / 1.3).loc[np.repeat(range(60), 5)]
    rows = rows.assign(scan=range(300)).reset_index(drop=True)
    options = OPTIONS | {"resamples": 200}
    found, named, apart = (fairray.audit(rows, **options, subject=each) for each in (None, "chart", "scan"))
    assert found == named and (found.subjects, apart.subjects) == (60, 300)
    assert len(said) == 1 and "Column chart looks like a patient" in said[0]
    terms = {"key": "scan", "label": "ill", "score": "risk", "attribute": "sex", "resamples": 200}
    assert fairray.compare_tables(rows.drop(columns="chart"), rows, **terms).subjects == 60
