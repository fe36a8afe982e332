"""A patient whom the job does not name is recognised, and an age or a site is not taken for one."""

import numpy as np
import pandas as pd
import pytest

from fairray import UserError, check, init_job, load_job, override_job
from fairray.config import dump_job, job_differences
from fairray.data.groups import Groups
from fairray.data.manifest import load_dataset
from fairray.data.subjects import likely_subject
from tests.data.hospital import cycle, picture, scans, table

JOB = "data: {manifest: rows.csv, text: null, findings: [normal], attributes: [sex]}"


def unnamed(folder, *overrides):
    (folder / "job.yaml").write_text(JOB)
    return load_job(folder / "job.yaml", overrides)


def subject_in(columns, attributes=("sex",), paths=None):
    cells = pd.DataFrame(columns).astype(str)
    groups = {name: Groups(*cells[name].replace("", None).factorize()) for name in attributes}
    return likely_subject(cells, groups, paths)


def people(count, rows_each=1, seed=0):
    random = np.random.default_rng(seed)
    age, site = random.integers(20, 90, count), random.integers(200, 240, count)
    columns = {
        "sex": random.choice(["F", "M"], count),
        "alter": age,
        "band": age // 20,
        "ort": site,
        "land": site // 10,
        "seen": pd.Timestamp("2020") + pd.to_timedelta(random.integers(0, 90, count), "D"),
        "weight": random.integers(500, 900, count) / 10,
    }
    return pd.DataFrame(columns).loc[np.arange(count).repeat(rows_each)]


@pytest.mark.parametrize("attribute", ["sex", "band", "land"])
@pytest.mark.parametrize(("count", "rows_each"), [(40, 3), (400, 25), (120, 128)])
def test_a_patient_is_known_by_rows_that_agree_whatever_the_title(count, rows_each, attribute):
    rows = people(count, rows_each)
    rows = rows.assign(code=[f"{5000 + 7 * number:x}" for number in rows.index]).sample(
        frac=1, random_state=0
    )
    assert subject_in(rows[["code", attribute, "alter"]], [attribute]) == "code"


@pytest.mark.parametrize("attributes", [["sex"], ["band"], ["land"], ["band", "land"]])
@pytest.mark.parametrize("count", [100, 1000])
def test_ages_sites_days_and_measurements_are_no_patients(count, attributes):
    assert [subject_in(people(count, seed=seed), attributes) for seed in range(3)] == [None] * 3


def test_an_attribute_may_vary_or_be_stated_at_the_first_visit_alone():
    visits = {"nr": np.arange(1, 41).repeat(3), "view": cycle("ABC", 120)}
    assert subject_in(visits | {"sex": cycle(["1", "", "", "2", "", ""], 120)}) == "nr"
    assert subject_in(visits | {"arm": cycle("xxxyyy", 120)}, ["view", "arm"]) == "nr"
    assert subject_in(visits, ["view"]) is None
    assert subject_in(visits | {"Patient No.": visits["nr"]}, ["view"]) == "Patient No."


def test_a_few_patients_who_came_back_are_enough():
    rows = people(500).assign(code=range(1000, 1500))
    assert subject_in(pd.concat([rows, rows[:15]], ignore_index=True)) == "code"


def test_the_age_and_the_codes_in_a_files_name_are_no_patient():
    faces = [(20 + row % 40, row % 2, row % 5, row) for row in range(120)]
    rows = pd.DataFrame(faces, columns=["age", "sex", "race", "time"])
    rows["path"] = [f"faces/{age}_{sex}_{race}_2017010915{time:07}.jpg" for age, sex, race, time in faces]
    assert subject_in(rows, ["race"], "path") is None


def test_a_named_patient_may_have_any_number_of_slices():
    paths = [f"oct/patient{row // 100}/slice{row % 100}.png" for row in range(300)]
    assert subject_in({"path": paths}, [], "path").pattern == "patient[0-9]+"


@pytest.mark.parametrize(
    "path",
    [
        "train/patient{0:05}/study{1}/view1.png",
        "files\\p10\\p{0:08}\\s{0}{1}\\a.png",
        "sub-{0:02}/ses-{1}/scan.png",
        "all/{0:08}_{1:03}.png",
        "export/A{0}X/{1}.png",
        "CXR_{0}_{1}_PA.png",
        "2021-0{2}/10{0:02}_{1}.png",
    ],
)
def test_patients_in_paths_stop_the_job_and_the_advice_works(tmp_path, path):
    names = [path.format(row // 3, row % 3, row % 6 + 1) for row in range(60)]
    for row, name in enumerate(names):
        picture(tmp_path / name.replace("\\", "/"), row)
    table(tmp_path / "rows.csv", image=names, sex=cycle("FFFMMM"), normal=cycle("01"))
    with pytest.raises(UserError, match="part of the paths in image") as raised:
        check(unnamed(tmp_path))
    advice = str(raised.value).partition("data.columns: ")[2].partition(";")[0]
    dataset = load_dataset(unnamed(tmp_path, f"data.columns={advice}", "data.subject=patient"))
    assert pd.factorize(dataset.subjects)[0].tolist() == [row // 3 for row in range(60)]
    assert pd.Series(dataset.splits.codes).groupby(dataset.subjects).nunique().max() == 1


def test_a_job_stops_until_it_names_the_subject_or_says_there_is_none(tmp_path):
    rows = pd.read_csv(scans(tmp_path, normal=cycle("01")))
    rows.rename(columns={"patient": "fall"}).to_csv(tmp_path / "rows.csv", index=False)
    job, none = unnamed(tmp_path), unnamed(tmp_path, "data.subject=null")
    (tmp_path / "sent.yaml").write_text(dump_job(job))
    for same in (job, override_job(job, ["train.seed=3"]), load_job(tmp_path / "sent.yaml")):
        with pytest.raises(UserError, match=r"Set data\.subject: fall; or .* data\.subject: null"):
            check(same)
    assert check(override_job(job, ["data.subject=fall"]))["subjects"] == 20
    (tmp_path / "stored.yaml").write_text(dump_job(none))
    assert check(tmp_path / "stored.yaml")["subjects"] == 60 and job_differences(job, none) == {}
    init_job(tmp_path / "rows.csv", tmp_path / "drafted.yaml")
    assert load_job(tmp_path / "drafted.yaml", ["data.text=image"]).data.subject == "fall"


def test_a_patient_in_a_joined_table_is_noticed(tmp_path):
    rows = pd.read_csv(scans(tmp_path, normal=cycle("01")))
    rows.drop(columns="patient").to_csv(tmp_path / "rows.csv", index=False)
    table(tmp_path / "more.csv", image=rows.image[::-1], fall=rows.patient[::-1])
    with pytest.raises(UserError, match="column fall looks like a patient"):
        check(unnamed(tmp_path, f"data.join={{table: {tmp_path}/more.csv, keys: image}}"))
