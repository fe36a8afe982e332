"""Tables whose rows are not images."""

import pandas as pd
import pytest

from fairray import UserError, check, init_job, load_job
from fairray.data.manifest import load_dataset
from tests.data.hospital import cycle, job_in, picture, scans, table

ILL = {"findings": ["ill"]}
VIEWS = ["front", "side", "close"]


def cases(folder):
    """30 cases with one to three images, 60 in all."""
    views = {view: [f"{n}{view}.png" * (k <= n % 3) for n in range(30)] for k, view in enumerate(VIEWS)}
    for seed, name in enumerate(filter(None, pd.DataFrame(views).to_numpy().ravel())):
        picture(folder / name, seed)
    ids = [f"c{n}" for n in range(30)]
    return table(folder / "rows.csv", case=ids, **views, ill=cycle("01", 30), sex=cycle("FFMM", 30))


@pytest.mark.parametrize("subject", ["case", None])
def test_each_image_of_a_row_becomes_a_row_of_one_subject(tmp_path, subject):
    cases(tmp_path)
    dataset = load_dataset(job_in(tmp_path, **ILL, image=VIEWS, subject=subject))
    assert dataset.images[:4].tolist() == ["0front.png", "1front.png", "1side.png", "2front.png"]
    assert dataset.findings["ill"].codes[:4].tolist() == [0, 1, 1, 0]
    assert (len(dataset), dataset.reading["manifest_rows"], len(set(dataset.subjects))) == (60, 60, 30)
    assert pd.Series(dataset.splits.codes).groupby(dataset.subjects).nunique().max() == 1


def test_images_that_a_job_leaves_unused_are_named_and_init_lists_them(tmp_path):
    init_job(cases(tmp_path), tmp_path / "drafted.yaml")
    assert load_job(tmp_path / "drafted.yaml", ["data.text=case"]).data.image == VIEWS
    warnings = load_dataset(job_in(tmp_path, **ILL, image="front", subject="case")).warnings
    assert any("that side and close name are not used" in each for each in warnings)


def test_a_row_with_no_image_or_filtered_out_is_counted(tmp_path):
    rows = pd.read_csv(cases(tmp_path))
    rows.loc[0, "front"] = None
    rows.to_csv(tmp_path / "rows.csv", index=False)
    keys = {**ILL, "image": VIEWS, "subject": "case", "where": {"case": {"exclude": "c2"}}}
    with pytest.raises(UserError, match=r"column front or side or close, row 2 .* no such image"):
        check(job_in(tmp_path, **keys))
    found = check(job_in(tmp_path, **keys, bad_images="skip"))
    assert (found["rows"], found["skipped"]["reasons"]) == (56, {"filter on case": 3, "bad image": 1})


def boxes(folder):
    """Of three readers, one draws two masses; or two draw a mass; or none sees any. 200 rows, 60 images."""
    kinds = [
        ["a Mass", "a Mass", "b Clear", "c Clear"],
        ["a Mass", "b Mass", "c Edema"],
        ["a Clear", "b Clear", "c Edema"],
    ]
    rows = [(f"x{n}", *box.split(), "FM"[n % 2]) for n in range(60) for box in kinds[n % 3]]
    for n in range(60):
        picture(folder / f"train/x{n}.png", n)
    return table(folder / "rows.csv", **pd.DataFrame(rows, columns=["image_id", "rad_id", "class", "sex"]))


BOXES = {"image": "train/{image_id}.png", "findings_in": "class", "findings": ["Mass"], "subject": None}


@pytest.mark.parametrize(
    ("keys", "counts"),
    [
        ({"merge": "any"}, {"negative": 20, "positive": 40}),
        ({"merge": "majority", "reader": "rad_id"}, {"negative": 40, "positive": 20}),
        ({"merge": "majority"}, {"negative": 20, "positive": 20, "(missing)": 20}),
    ],
)
def test_the_rows_of_an_image_are_merged(tmp_path, keys, counts):
    boxes(tmp_path)
    found = check(job_in(tmp_path, **BOXES, **keys))
    assert (found["findings"]["Mass"], found["attributes"]["sex"]) == (counts, {"F": 30, "M": 30})
    assert (found["manifest_rows"], found["rows"], found["skipped"]["rows"]) == (200, 60, 140)
    assert sum(found["skipped"]["reasons"].values()) == 140


def test_rows_that_disagree_about_an_image_are_asked_about(tmp_path):
    to_do = init_job(boxes(tmp_path), tmp_path / "drafted.yaml")
    assert "data.merge" in to_do[0]
    drafted = check(load_job(tmp_path / "drafted.yaml", ["data.merge=majority", "data.findings=[Mass]"]))
    assert drafted["findings"]["Mass"] == {"negative": 40, "positive": 20}
    with pytest.raises(UserError, match=r"labels differ; set data\.merge"):
        check(job_in(tmp_path, **BOXES))
    assert check(job_in(tmp_path, **BOXES, merge="never"))["rows"] == 200


def test_a_majority_chooses_among_several_classes(tmp_path):
    boxes(tmp_path)
    keys = {"image": BOXES["image"], "subject": None, "label": "class", "reader": "rad_id"}
    keys["prompts"] = {name: name for name in ("Clear", "Edema", "Mass")}
    assert check(job_in(tmp_path, **keys, merge="majority"))["labels"] == {
        "Clear": 40,
        "Edema": 0,
        "Mass": 20,
    }
    with pytest.raises(UserError, match="choose majority"):
        job_in(tmp_path, **keys, merge="any")


def test_an_attribute_of_one_visit_holds_for_the_subject(tmp_path):
    scans(tmp_path, ill=cycle("01"), sex=cycle(["1", "", "", "2", "", ""]), visit=cycle("abc"))
    assert any("data.per_subject" in each for each in check(job_in(tmp_path, **ILL))["warnings"])
    assert check(job_in(tmp_path, **ILL, per_subject="sex"))["attributes"]["sex"] == {"1": 30, "2": 30}
    later = job_in(tmp_path, **ILL, per_subject=["sex"], where={"visit": ["b", "c"], "sex": "1"})
    assert load_dataset(later).attributes["sex"].counts() == {"1": 20}
    init_job(tmp_path / "rows.csv", tmp_path / "drafted.yaml")
    assert load_job(tmp_path / "drafted.yaml", ["data.text=visit"]).data.per_subject == ["sex"]


def test_a_subject_whose_rows_disagree_fills_in_nothing(tmp_path):
    scans(tmp_path, ill=cycle("01"), sex=cycle(["F", "M", "", "F", "", "f"]))
    groups = load_dataset(job_in(tmp_path, **ILL, per_subject=["sex"])).attributes["sex"]
    assert groups.values()[:6] == ["F", "M", None, "F", "F", "F"]


def test_a_row_with_no_subject_stands_alone(tmp_path):
    scans(tmp_path, ill=cycle("01"), patient=[f"L{n // 3}" if n >= 15 else "" for n in range(60)])
    found = check(job_in(tmp_path, **ILL))
    assert (found["rows"], found["subjects"]) == (60, 30)
    assert "15 rows have no patient, and each stands alone as a subject (rows 2-16)." in found["warnings"]


def test_an_id_that_is_written_only_in_a_subjects_first_row_is_refused(tmp_path):
    scans(tmp_path, ill=cycle("01"), patient=["" if n % 3 else f"P{n}" for n in range(60)])
    with pytest.raises(UserError, match="repeat a subject's id in each of its rows"):
        check(job_in(tmp_path, **ILL))
