import json
import zipfile
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fairray
from fairray import RunFolder
from fairray.evaluation.small_groups import Suppression
from fairray.tracking.client import open_client
from fairray.tracking.mirror import recorded_at
from tests.support import FROZEN, edited_manifest, predictions, train_briefly

STRAY = "Zqx 07700 900123"
REFIT = (*FROZEN, "train.epochs=0", "fairness.method=group_thresholds", "fairness.attributes=sex")


@pytest.fixture(scope="module")
def one_patient(make_job, manifest, tmp_path_factory):
    """The setting that gives one patient of the test split, and one of training, a stray value of sex."""
    place = tmp_path_factory.mktemp("stray")
    scored = predictions(train_briefly(make_job(*FROZEN, "train.epochs=0"), place / "run"))
    patients = pd.read_csv(manifest, dtype=str).patient
    strays = {
        scored[scored.split == "test"].subject.iloc[0]: STRAY,
        patients[~patients.isin(scored.subject)].iloc[0]: f"{STRAY}4",
    }
    return edited_manifest(
        manifest, place / "rows.csv", lambda rows: rows.assign(sex=rows.patient.map(strays).fillna(rows.sex))
    )


def text_in(folder):
    parts = []
    for file in filter(Path.is_file, folder.rglob("*")):
        is_word = file.suffix == ".docx"
        parts.append(zipfile.ZipFile(file).read("word/document.xml") if is_word else file.read_bytes())
    return b"".join(parts).decode("latin-1")


def sent(folder, place):
    """All that MLflow holds of a folder and of the runs inside it, as text; its artifacts go to `place`."""
    records = []
    for number, run in enumerate([folder, *folder.children()]):
        where = recorded_at(run)
        client = open_client(where["uri"])
        records.append(client.get_run(where["run_id"]).to_dictionary())
        (place / str(number)).mkdir(parents=True)
        client.download_artifacts(where["run_id"], "", str(place / str(number)))
    return json.dumps(records, default=str) + text_in(place)


def assert_nothing_is_left_over(record, whole, groups):
    for cell in ("true_positives", "false_negatives", "false_positives", "true_negatives"):
        parts = [
            value
            for key, value in record.items()
            if key.startswith(groups) and key.endswith(f"/confusion/{cell}")
        ]
        total = record[f"{whole}/confusion/{cell}"]
        # A comparison's groups lie beside its own totals.
        assert len(parts) >= 2 and sum(parts) - total * (groups == f"{whole}/") == pytest.approx(total)


def test_a_run_keeps_a_group_of_one_and_nothing_that_leaves_it_does(make_job, one_patient, tmp_path):
    job = make_job(one_patient, *REFIT, "train.epochs=1", "fairness.training_lambda=1")
    run = fairray.train(job, tmp_path / "run", local=True)
    paper = fairray.export_report(run.path, tmp_path / "paper")
    whole, record = run.metrics()["test"], fairray.show_run(str(run.path))

    assert whole.attributes["sex"].groups[STRAY].subjects == 1 and STRAY in run.report_file.read_text()
    assert STRAY not in sent(run, tmp_path / "sent") + text_in(run.model_folder) + text_in(paper)
    assert record["test/count"] == whole.count - 2 and "report.html" in record["artifacts"]
    assert_nothing_is_left_over(record, "test", "test/sex/")
    assert_nothing_is_left_over(record, "test", "test/clinic/")
    counts = json.loads((tmp_path / "sent/0/run.json").read_text())["data"]
    audit = json.loads((tmp_path / "sent/0/metrics.json").read_text())["test"]
    assert counts["splits"]["test"]["labels"] == audit["labels"]
    assert counts["labels"]["yes"] == sum(of["labels"]["yes"] for of in counts["splits"].values())
    assert counts["rows"] + counts["skipped"]["rows"] == counts["manifest_rows"]
    assert f"| (all rows) | {whole.count - 2} |" in (run.model_folder / "README.md").read_text()
    assert "left out of every figure" in (paper / "methods.txt").read_text()


@pytest.mark.slow
def test_so_does_a_study_with_folds(make_job, one_patient, tmp_path):
    job = make_job(one_patient, *REFIT, "comparison.seeds=1")
    result = fairray.study(job, tmp_path / "study", folds=2, local=True)
    study, paper = (
        RunFolder(tmp_path / "study"),
        fairray.export_report(tmp_path / "study", tmp_path / "paper"),
    )
    record = fairray.show_run(str(study.path))

    assert result.count == 400 and STRAY in result.not_covered
    assert STRAY not in sent(study, tmp_path / "sent") + text_in(Path(result.model)) + text_in(paper)
    assert record["comparison/test/count"] == 396
    assert_nothing_is_left_over(record, "comparison/test/candidate", "comparison/test/candidate/")
    inner = fairray.show_run(record["children"][0])
    assert "validation/auc" in inner and not any("confusion" in key for key in inner)


rows_of_patients = st.lists(
    st.tuples(
        st.sampled_from(["a", "a", "a", "b", "b", "c", None]),
        st.sampled_from(["f", "f", "m", "m", None]),
        st.booleans(),
    ),
    min_size=1,
    max_size=60,
)


@given(rows_of_patients)
def test_every_cell_that_is_shown_or_left_over_has_enough_subjects(patients):
    rows = pd.DataFrame(patients, columns=["race", "sex", "split"]).astype({"race": "str", "sex": "str"})
    rows = rows.assign(subject=rows.index, **{"race & sex": rows.race + " & " + rows.sex})
    rows = pd.concat([rows, rows], ignore_index=True).rename_axis("row").reset_index()
    attributes = ["race", "sex", "race & sex"]
    suppression = Suppression.of(rows, dict.fromkeys(attributes, ()), 3)
    shown = suppression.applied_to(rows)

    assert len(shown) + len(suppression.withheld) == len(rows)
    for name in attributes:
        assert (shown.groupby(["split", name], dropna=False).subject.nunique() >= 3).all()
        assert not shown[name].isin(suppression.hidden[name]).any()


def test_a_lone_stray_is_not_merged_with_rows_that_another_attribute_lacks_too():
    race = [*"ab" * 10, "stray", *[None] * 8]
    rows = pd.DataFrame({"race": race, "sex": [*"fm" * 10, "f", *[None] * 8]}, dtype="str")
    rows = rows.assign(row=rows.index, subject=rows.index, split="test")
    assert Suppression.of(rows, {"race": (), "sex": ()}, 5).withheld.row.tolist() == [20]
