import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy.stats import binom, norm

from fairray import UserError, audit, check, init_job, load_job
from fairray.cli import display
from fairray.data.checks import detectable_gap
from fairray.data.dataset import Dataset
from fairray.data.groups import Groups
from fairray.data.manifest import load_dataset


@pytest.fixture
def site(make_job, manifest, tmp_path):
    """Sixty rows with scans of their own, and a function that makes their job."""
    rows = pd.read_csv(manifest, dtype=str)[:60]
    (tmp_path / "scans").mkdir()
    for name in rows.image:
        shutil.copy(manifest.parent / name, tmp_path / name)

    def job(*overrides):
        rows.to_csv(tmp_path / "rows.csv", index=False)
        return make_job(f"data.manifest={tmp_path}/rows.csv", f"data.images={tmp_path}", *overrides)

    return rows, job


def test_all_problems_come_at_once_with_their_rows(site, tmp_path):
    rows, job = site
    rows["use"] = ["train"] * 41 + ["val"] * 9 + ["test"] * 10
    rows.loc[1, "disease"], rows.loc[2, "note"], rows.loc[3, "image"] = "maybe", "", "scans/1-RIGHT.jpg"
    (tmp_path / rows.image[4]).write_bytes(b"not an image")
    Image.open(tmp_path / rows.image[5]).save(tmp_path / rows.image[59], compress_level=0)
    with pytest.raises(UserError) as raised:
        check(job("data.split=use", "data.missing=stop"))
    count, *lines = str(raised.value).splitlines()
    expected = [
        ("row 3 ('maybe')", "not among"),
        ("row 5 (", "which has 'scans/1-right.png'"),
        ("row 6 (", "not a readable image"),
        ("row 4 ('')", "the text is blank"),
        ("row 42 ('20'), row 43 ('20')", "the same subject is in two splits"),
        ("row 7 ('scans/2-right.png'), row 61 (", "the same image is in two splits"),
    ]
    assert count == "6 problems:"
    for line, (place, problem) in zip(lines, expected, strict=True):
        assert place in line and problem in line


def test_skipped_rows_are_counted_by_reason_and_by_group(site, tmp_path, capsys):
    rows, job = site
    (tmp_path / rows.image[0]).unlink()
    Image.new("L", (32, 32), 7).save(tmp_path / rows.image[1])
    rows.loc[[0, 2, 3], "sex"] = "Unknown"
    assert "Nearly constant images, 1 in all, are used" in " ".join(
        check(job("data.bad_images=skip"))["warnings"]
    )
    found = check(job("data.bad_images=skip", "data.blank_images=skip", "data.missing=skip"))
    assert found["skipped"]["reasons"] == {"bad image": 1, "blank image": 1, "missing value": 2}
    assert (found["manifest_rows"], found["rows"]) == (60, 56)
    for clinic, count in rows.clinic.value_counts().items():
        assert (
            found["attributes"]["clinic"][clinic] + found["skipped"]["attributes"]["clinic"][clinic] == count
        )
    display.counts(found)
    assert "Skipped, of the manifest's 60 rows: 1 for a bad image" in capsys.readouterr().out


def test_every_spelling_of_missing_follows_the_one_policy(site):
    rows, job = site
    rows.loc[:4, "sex"] = ["", "NA", "Unknown", "-1", "declined"]

    def sexes(policy):
        dataset = load_dataset(job(f"data.missing={policy}", "data.missing_values=[Declined]"))
        return dataset.attributes["sex"].values()

    known = rows.sex[5:].tolist()
    assert sexes("overall") == [None] * 5 + known
    assert sexes("group") == ["(not stated)"] * 5 + known
    assert sexes("skip") == known
    with pytest.raises(UserError, match=r"column sex, row 2 .* row 6 \('declined'\): the value is missing"):
        sexes("stop")


def test_twelve_bits_in_sixteen_are_recorded_and_pointed_out(site, tmp_path):
    rows, job = site
    for path in (tmp_path / name for name in rows.image):
        Image.fromarray(np.asarray(Image.open(path).convert("L")) * np.uint16(16)).save(path)
    found = check(job())
    assert found["scalings"] == {"0 to 65535": 60} and "come out faint" in " ".join(found["warnings"])
    found = check(job("data.decoding.intensity=[0, 4095]"))
    assert found["scalings"] == {"0 to 4095": 60} and "come out faint" not in " ".join(found["warnings"])


def test_repeated_texts_and_small_groups_are_reported(site):
    rows, job = site
    rows["note"] = ["same"] * 3 + ["word " * 76] + [f"note {row}" for row in range(56)]
    found = check(job())
    assert [
        found[key] for key in ("distinct_texts", "rows_with_a_repeated_text", "rows_with_over_75_words")
    ] == [58, 3, 1]
    assert any("give noisy figures: rural, urban" in warning for warning in found["warnings"])


def two_groups(first, second, rows_a_subject=1):
    codes = np.repeat([0, 1], [first, second]).repeat(rows_a_subject)
    subjects = np.arange(first + second).repeat(rows_a_subject)
    groups = Groups(codes, ["a", "b"])
    return Dataset(None, *[subjects] * 6, groups, None, {"site": groups}, subjects, subjects)


@pytest.mark.parametrize(("first", "second"), [(60, 400), (500, 500)])
def test_the_detectable_gap_is_found_four_times_in_five(first, second):
    gap = detectable_gap(two_groups(first, second), "site")["any_groups"]
    hits, others = np.arange(first + 1)[:, None], np.arange(second + 1)
    pooled = (hits + others) / (first + second)
    error = np.sqrt(pooled * (1 - pooled) * (1 / first + 1 / second))
    found = np.abs(hits / first - others / second) > norm.ppf(0.975) * error
    chances = binom.pmf(hits, first, 0.5 + gap / 2) * binom.pmf(others, second, 0.5 - gap / 2)
    assert chances[found].sum() == pytest.approx(0.8, abs=0.02)


def test_more_rows_of_the_same_subjects_detect_no_more_and_too_few_detect_nothing():
    assert detectable_gap(two_groups(50, 50, 4), "site") == detectable_gap(two_groups(50, 50), "site")
    for few in (0, 1):
        found = detectable_gap(two_groups(50, few), "site")
        assert found["any_groups"] is None and found["reason"].startswith("b has too few")


def test_init_writes_a_job_that_reads_the_same_data_and_overwrites_nothing(site, tmp_path):
    rows, job = site
    expected = load_dataset(job())
    table = rows.assign(image=rows.image.str.removeprefix("scans/"), reviewed=["yes", "no"] * 30)
    table.rename(columns={"patient": "Patient ID", "image": "File: name"}).to_excel(
        tmp_path / "t.xlsx", index=False
    )
    assert init_job(tmp_path / "t.xlsx", tmp_path / "job.yaml") == []
    assert load_dataset(load_job(tmp_path / "job.yaml")).fingerprint() == expected.fingerprint()
    with pytest.raises(UserError, match="File exists"):
        init_job(tmp_path / "t.xlsx", tmp_path / "job.yaml")


def test_init_bins_numbers_and_says_what_it_could_not_guess(tmp_path):
    pd.DataFrame({"file": [f"{row}.png" for row in range(101)], "Age": range(101)}).to_csv(tmp_path / "t.csv")
    to_do = init_job(tmp_path / "t.csv", tmp_path / "job.yaml")
    assert [line.split()[1] for line in to_do] == ["data.images", "data.text", "data.subject"]
    with pytest.raises(UserError, match=r"data\.text is needed: give a column"):
        load_job(tmp_path / "job.yaml")
    assert load_job(tmp_path / "job.yaml", ["data.text=file"]).data.attributes["Age"].bins == [25, 50, 75]


def test_audit_warns_of_doubtful_cells_and_names_all_bad_ones(tmp_path, monkeypatch):
    said = []
    monkeypatch.setattr("logging.Logger.warning", lambda logger, message: said.append(message))
    rows = pd.DataFrame(
        {"ill": [-1, 1] * 4, "risk": "0.5", "age": ["0-2", "9-Mar"] * 4, "id": list("abcdefgh")}
    )
    options = {"label": "ill", "score": "risk", "attributes": ["age"], "subject": "id", "resamples": 0}
    rows.to_csv(tmp_path / "t.csv")
    assert audit(tmp_path / "t.csv", **options).count == 8
    assert len(said) == 1 and "turned ranges into dates" in said[0]
    rows.loc[0, "risk"], rows.loc[1, "id"] = "high", "1.2E+15"
    rows.to_csv(tmp_path / "t.csv")
    with pytest.raises(UserError, match=r"(?s)2 problems.*row 3 .* rounded this id.*row 2 .* not a number"):
        audit(tmp_path / "t.csv", **options)
