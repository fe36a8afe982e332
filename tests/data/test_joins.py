import zipfile

import pandas as pd
import pytest

from fairray import UserError, check
from fairray.data.manifest import load_dataset
from tests.data.hospital import cycle, job_in, scans, table

RACES = ["White", "Black", "Asian"]
TASK = {"findings": ["normal"], "unmentioned": "negative", "attributes": ["race"]}


@pytest.fixture
def joined(tmp_path):
    """Study 519 has no label. Patient 0 is listed twice alike, and patient 1 three times, in two ways."""
    scans(tmp_path, study=[500 + row // 3 for row in range(60)])
    table(tmp_path / "labels.csv", StudyID=[f"{500 + n}.0" for n in range(19)], normal=cycle(["", "1.0"], 19))
    patients, races = (
        [*range(20), 0, 1, 1, 77, 77],
        [*cycle(RACES, 20), "WHITE", "Asian", "Asian", *RACES[:2]],
    )
    table(tmp_path / "visits.csv", patient=patients, race=races, ward=range(25))

    def job(labels=(), visits=(("repeated", "missing"),), **data):
        joins = [{"table": "labels.csv", "keys": {"study": "study id"}} | dict(labels)]
        joins += [{"table": "visits.csv", "keys": "patient"} | dict(visits)]
        return job_in(tmp_path, join=joins, **TASK | data)

    return job


def test_a_join_adds_no_row_and_an_absent_label_is_no_negative_one(joined):
    found = check(joined())
    assert found["rows"] == found["manifest_rows"] == 60
    assert found["findings"]["normal"] == {"negative": 30, "positive": 27, "(missing)": 3}
    labels, visits = found["joins"]
    assert labels["unmatched"] == {"keys": 1, "rows": 3, "first_keys": ["study '519'"]}
    assert visits["repeated"]["first_keys"] == ["patient '0'"] and visits["unused_rows"] == 2
    assert visits["conflicting"] == {"keys": 1, "rows": 3, "first_keys": ["patient '1'"]}
    # Warnings reach the records, which name nobody.
    assert "labels.csv has no row for 1 key" in found["warnings"][0] and "519" not in str(found["warnings"])


def test_the_rows_are_those_of_a_merge_in_pandas(joined, tmp_path):
    rows, visits = (pd.read_csv(tmp_path / name) for name in ("rows.csv", "visits.csv"))
    for rule in ("first", "last"):
        merged = rows.merge(visits.drop_duplicates("patient", keep=rule), how="left", on="patient")
        found = load_dataset(joined(visits={"repeated": rule})).attributes["race"].values()
        assert [race.lower() for race in found] == merged.race.str.lower().tolist()


def test_keys_with_two_values_are_named_with_the_way_to_settle_it(joined):
    named = (
        r"1 of its keys: patient '1' has race 'Black' \(row 3\) and 'Asian' \(row 23\).*repeated: commonest"
    )
    with pytest.raises(UserError, match=named):
        check(joined(visits={}))
    for rule, race in {"commonest": "Asian", "missing": None}.items():
        assert load_dataset(joined(visits={"repeated": rule})).attributes["race"].values()[3:6] == [race] * 3
    # Rows that a filter leaves out raise no objection.
    assert check(joined(visits={}, where={"patient": {"exclude": 1}}))["rows"] == 57


def test_each_column_of_a_repeated_key_is_settled_by_itself(tmp_path):
    scans(tmp_path, normal=cycle("01"))
    visits = {"race": cycle("WWWBB", 100), "ward": cycle("abcdd", 100), "payer": cycle("xxyyz", 100)}
    table(tmp_path / "visits.csv", subject_id=[row // 5 for row in range(100)], **visits)
    join = {"table": "visits.csv", "keys": {"patient": "subject_id"}, "repeated": "commonest"}
    payer = {"column": "payer", "map": {name: name for name in "xyz"}}
    attributes = {"race": "race", "ward": "ward", "payer": payer}
    found = check(
        job_in(tmp_path, join=join, findings=["normal"], attributes=attributes, subject="subject_id")
    )
    assert [
        of.get(name) for of, name in zip(found["attributes"].values(), ["W", "d", "(missing)"], strict=True)
    ] == [60] * 3
    assert found["subjects"] == 20


def test_unmatched_rows_can_be_skipped_or_refused(joined):
    found = check(joined({"unmatched": "skip"}))
    assert (found["rows"], found["skipped"]["reasons"]) == (57, {"key that labels.csv lacks": 3})
    with pytest.raises(UserError, match=r"row 59 \('519'\).*has no such key"):
        check(joined({"unmatched": "stop"}))
    with pytest.raises(
        UserError, match=r"none of the keys.*like study id '500.0', and here like patient '0'"
    ):
        check(joined({"keys": {"patient": "study id"}}))


def test_a_bad_cell_is_named_in_its_own_table_and_a_misspelt_column_in_any(joined, tmp_path):
    with pytest.raises(UserError, match="did you mean 'race'"):
        check(joined(attributes=["rase"]))
    table(tmp_path / "labels.csv", StudyID=range(500, 520), normal=["maybe", *cycle("01", 19)])
    with pytest.raises(UserError, match=r"labels.csv, column normal, row 2 \('maybe'\): not among"):
        check(joined())


def test_several_keys_and_a_key_that_is_made(tmp_path):
    scans(tmp_path, visit=[f"site-{row % 2}/v{row // 2}" for row in range(60)])
    pairs = [(site, visit) for site in range(2) for visit in range(30)]
    table(
        tmp_path / "more.csv",
        **dict(zip("sv", zip(*pairs, strict=True), strict=True)),
        normal=[s for s, _ in pairs],
    )
    made = {"s": {"of": "visit", "pattern": "site-([0-9])"}, "v": {"of": "visit", "pattern": "[0-9]+$"}}
    job = job_in(tmp_path, columns=made, join={"table": "more.csv", "keys": ["s", "v"]}, findings=["normal"])
    assert load_dataset(job).findings["normal"].codes.tolist() == cycle([0, 1])


@pytest.mark.parametrize(
    ("rule", "kept"),
    [("frontal", 40), (["Frontal", "Lateral"], 50), ({"exclude": "Lateral"}, 50)],
)
def test_filtered_rows_are_counted_and_never_opened(tmp_path, rule, kept):
    scans(tmp_path, normal=cycle("01"), view=cycle(["Frontal"] * 4 + ["", "Lateral"]))
    if rule != ["Frontal", "Lateral"]:
        (tmp_path / "scans/5.png").unlink()
    found = check(job_in(tmp_path, findings=["normal"], where={"view": rule}))
    assert (found["rows"], found["skipped"]["reasons"]) == (kept, {"filter on view": 60 - kept})
    for kind, name, group in ("findings", "normal", "positive"), ("attributes", "sex", "M"):
        assert found[kind][name][group] + found["skipped"][kind][name].get(group, 0) == 30


def test_a_filter_warns_of_a_value_that_only_resembles_its_own(tmp_path):
    scans(tmp_path, normal=cycle("01"), view=["P.A.", *cycle(["PA", "PA", "LL"], 59)])
    warnings = check(job_in(tmp_path, findings=["normal"], where={"view": "PA"}))["warnings"]
    assert warnings[0] == "Some values of view only resemble those that its filter names (row 2)."


def test_a_filter_on_numbers_keeps_the_manifests_row_numbers(tmp_path):
    scans(tmp_path, normal=cycle("01"), age=[f"{row:03}Y" for row in range(60)])
    job = job_in(tmp_path, findings=["normal"], where={"age": {"at_least": 18, "below": 50}})
    assert load_dataset(job).positions.tolist() == list(range(18, 50))
    unknown = job_in(tmp_path, findings=["normal"], where={"age": {"at_least": 18}}, missing_values=["059Y"])
    assert load_dataset(unknown).positions[-1] == 58
    with pytest.raises(UserError, match=r"no row has \['x'\] in column sex"):
        check(job_in(tmp_path, findings=["normal"], where={"sex": "X"}))


@pytest.mark.parametrize(
    ("pattern", "message"), [("x[0-9]+", "finds nothing"), ("(?<=s)1", "RE2"), ("(", "regular")]
)
def test_a_pattern_that_cannot_work_says_why(tmp_path, pattern, message):
    scans(tmp_path, normal=cycle("01"))
    with pytest.raises(UserError, match=message):
        check(job_in(tmp_path, findings=["normal"], columns={"patient": {"of": "image", "pattern": pattern}}))


@pytest.mark.parametrize("zipped", [False, True])
def test_reports_come_from_a_file_for_each_study(tmp_path, zipped):
    scans(tmp_path, normal=cycle("01"))
    report = " HISTORY: cough\r\n\r\n FINDINGS:\r\n Heart: größe {0}.\r\n\r\n IMPRESSION: none\r\n"
    files = {f"r/{n}.txt": report.format(n).encode(["utf-8", "utf-16", "cp1252"][n % 3]) for n in range(18)}
    files["r/18.txt"] = b"No headings here."
    with zipfile.ZipFile(tmp_path / "reports.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
        if not zipped:
            archive.extractall(tmp_path)
    text = {"file": "r/{patient}.txt", "sections": ["impression", "findings"]}
    dataset = load_dataset(
        job_in(tmp_path, findings=["normal"], text=text, reports="reports.zip" if zipped else None)
    )
    expected = [*(f"none Heart: größe {n}." for n in range(18)), "No headings here.", "normal"]
    assert dataset.texts[::3].tolist() == expected and dataset.reading["captions"] == 3
    with pytest.raises(UserError, match=r"no such file in .*data\.reports"):
        check(job_in(tmp_path, findings=["normal"], text={"file": "{patient}.txt"}))
