import pytest

from fairray import UserError, check
from fairray.data.manifest import load_dataset
from tests.data.hospital import cycle, job_in, scans

MARKED = ["1.0", "", "0.0", "-1.0", "", "1"]
AS_LABEL = {"label": "edema", "prompts": {"0": "clear lungs", "1": ["edema", "fluid"]}}


def sides(negative, positive, missing=0, names=("negative", "positive")):
    return dict(zip(names, (negative, positive), strict=True)) | ({"(missing)": missing} if missing else {})


@pytest.mark.parametrize(
    ("uncertain", "unmentioned", "counts"),
    [
        ("left_out", "negative", (30, 20, 10)),
        ("positive", "negative", (30, 30)),
        ("negative", "left out", (20, 20, 20)),
        ("left_out", "positive", (10, 40, 10)),
    ],
)
@pytest.mark.parametrize("blank", ["", "NA"])
def test_marks_count_as_the_job_says(tmp_path, uncertain, unmentioned, counts, blank):
    scans(tmp_path, edema=[cell or blank for cell in cycle(MARKED)])
    said = {"uncertain": uncertain, "unmentioned": unmentioned}
    assert check(job_in(tmp_path, findings=["edema"], **said))["findings"] == {"edema": sides(*counts)}
    assert check(job_in(tmp_path, **AS_LABEL, **said))["labels"] == sides(*counts, names="01")


@pytest.mark.parametrize(
    ("cells", "said", "asked"),
    [
        (MARKED, {}, "data.uncertain and data.unmentioned what -1 and a blank mean:"),
        (MARKED, {"unmentioned": "negative"}, "with data.uncertain what -1 means:"),
        (["1.0", ""], {}, "with data.unmentioned what a blank means:"),
    ],
)
@pytest.mark.parametrize("task", [AS_LABEL, {"findings": ["edema"]}], ids=["label", "findings"])
def test_it_asks_what_marks_mean(tmp_path, cells, said, asked, task):
    scans(tmp_path, edema=cycle(cells))
    with pytest.raises(UserError, match=asked):
        check(job_in(tmp_path, **task, **said))


@pytest.mark.parametrize(
    ("classes", "mark", "option"),
    [
        (["0", "1"], "", "unmentioned"),
        (["0", "1"], "-1", "uncertain"),
        (["no", "yes"], "NA", "unmentioned"),
        (["benign", "malignant"], "Uncertain", "uncertain"),
    ],
)
def test_one_kind_of_mark_is_asked_about_too(tmp_path, classes, mark, option):
    scans(tmp_path, edema=cycle([*classes, classes[1], mark]))
    task = {"label": "edema", "prompts": dict(zip(classes, ["well", "ill"], strict=True))}
    with pytest.raises(UserError, match=f"say with data.{option} what"):
        check(job_in(tmp_path, **task))
    assert check(job_in(tmp_path, **task, **{option: "left_out"}))["labels"] == sides(15, 30, 15, classes)


def test_a_negative_label_is_0_whichever_class_the_score_stands_for(tmp_path):
    scans(tmp_path, edema=cycle(["1", "0", "", "1", ""]))
    job = job_in(tmp_path, **AS_LABEL, positive="0", unmentioned="negative")
    assert check(job)["labels"] == {"1": 24, "0": 36}


def test_lists_written_in_several_ways_in_one_column(tmp_path):
    cells = [
        "Mass|Edema",
        "Cardiomegaly, Pleural Effusion, Mass, Edema",
        "['Edema' 'Mass']",
        "Mass, benign",
        "Edema",
    ]
    scans(tmp_path, seen=cycle(cells))
    found = check(job_in(tmp_path, findings_in="seen", findings=["Mass", "Mass, benign", "Edema"]))
    assert [of["positive"] for of in found["findings"].values()] == [36, 12, 48]


def test_a_finding_may_have_its_own_rule_and_column(tmp_path):
    scans(tmp_path, edema=cycle(MARKED), other=cycle(["1.00E+00", "0E-01", "unknown", "yes"]))
    findings = {"edema": None, "strict": {"source": "EDEMA", "uncertain": "positive"}, "mass": "other"}
    found = check(job_in(tmp_path, findings=findings, uncertain="left_out", unmentioned="negative"))
    assert found["findings"] == {
        "edema": sides(30, 20, 10),
        "strict": sides(30, 30),
        "mass": sides(15, 30, 15),
    }
    assert sum(split["findings"]["strict"]["positive"] for split in found["splits"].values()) == 30


@pytest.mark.parametrize(
    "written", ["|".join, "; ".join, ",".join, str, lambda names: "{" + ",".join(names).upper() + "}"]
)
def test_findings_in_one_cell(tmp_path, written):
    lists = [
        ["No Finding"],
        ["Pleural_Effusion", "Mass"],
        ["Effusion"],
        ["Mass", "Effusion", "Hernia"],
        ["Mass"],
    ]
    scans(tmp_path, seen=cycle(list(map(written, lists))))
    found = check(job_in(tmp_path, findings_in="seen", findings=["Mass", "Effusion", "Pleural Effusion"]))
    assert [of["positive"] for of in found["findings"].values()] == [36, 24, 12]
    assert any("also lists hernia, no finding" in text.lower() for text in found["warnings"])
    with pytest.raises(UserError, match="never lists 'Masses'"):
        check(job_in(tmp_path, findings_in="seen", findings=["Masses"]))


def test_a_blank_list_is_asked_about_and_an_unknown_one_is_missing(tmp_path):
    scans(tmp_path, seen=cycle(["Mass", "", "unknown", "Mass|Edema", "Edema"]))
    task = {"findings_in": "seen", "findings": ["Mass"]}
    with pytest.raises(UserError, match="what a blank means"):
        check(job_in(tmp_path, **task))
    assert check(job_in(tmp_path, **task, unmentioned="negative"))["findings"]["Mass"] == sides(24, 24, 12)


def test_a_finding_with_one_class_is_named(tmp_path):
    scans(tmp_path, edema=cycle("01"), hernia="0")
    with pytest.raises(UserError, match=r"only the classes \['negative'\] of hernia"):
        check(job_in(tmp_path, findings=["edema", "hernia"]))


def test_without_notes_captions_come_from_the_prompts(tmp_path):
    scans(tmp_path, edema=cycle("01"), mass=cycle("0011"))
    dataset = load_dataset(job_in(tmp_path, **AS_LABEL))
    assert set(dataset.texts[::2]) == {"clear lungs"} and set(dataset.texts[1::2]) == {"edema", "fluid"}
    dataset = load_dataset(job_in(tmp_path, findings={"edema": {"positive": "fluid"}, "mass": None}))
    assert dataset.texts[:4].tolist() == ["no edema, no mass", "fluid", "mass", "fluid, mass"]
    assert "no column text" in check(job_in(tmp_path, **AS_LABEL, text="text"))["warnings"][0]
    with pytest.raises(UserError, match="recall cannot judge"):
        check(job_in(tmp_path, "comparison.gap=recall_gap", **AS_LABEL))


def test_an_empty_note_follows_the_policy_on_missing_values(tmp_path):
    scans(tmp_path, edema=cycle("01"), note=[f"note {row}" * (row % 10 > 0) for row in range(60)])
    found = check(job_in(tmp_path, **AS_LABEL, text="note"))
    assert (found["rows"], found["captions"]) == (60, 6)
    for job in ({**AS_LABEL, "missing": "skip"}, {}):
        found = check(job_in(tmp_path, **job, text="note"))
        assert (found["rows"], found["captions"], found["skipped"]["reasons"]) == (54, 0, {"missing text": 6})
    with pytest.raises(UserError, match=r"row 2 .* the text is blank"):
        check(job_in(tmp_path, **AS_LABEL, text="note", missing="stop"))


@pytest.mark.parametrize(
    ("data", "setting", "message"),
    [
        (AS_LABEL, "name=x", "not both"),
        ({}, "comparison.findings=mass", "comparison.findings names 'mass'"),
        ({}, "evaluation.threshold={mass: 0.2}", "evaluation.threshold names 'mass'"),
        ({}, "evaluation.select=recall", "not judged by recall"),
        ({"uncertain": "ignore"}, "name=x", "'negative', 'positive' or 'left_out'"),
        ({"findings": {"a": {"sorce": "b"}}}, "name=x", "did you mean source"),
    ],
)
def test_mistakes_in_a_job_with_findings(tmp_path, data, setting, message):
    with pytest.raises(UserError, match=message):
        job_in(tmp_path, setting, **{"findings": ["edema"]} | data)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("data.attributes=[]", "data.attributes: name the columns whose groups you compare"),
        ("data.attributes=null", "data.attributes: name the columns whose groups you compare"),
        ("data.prompts={'0': [], '1': ill}", "data.prompts.0 is empty; fill it in"),
        ("data.image=[a, [b]]", "data.image: give a column, a template"),
        ("data.per_subject=[age]", r"per_subject needs data.subject, and names among \['sex'\]"),
        ("evaluation.threshold={F: 0.4, M: 0.6}", "by group, set fairness.method: group_thresholds"),
    ],
)
def test_mistakes_are_told_in_the_users_terms(tmp_path, setting, message):
    with pytest.raises(UserError, match=message):
        job_in(tmp_path, setting, **AS_LABEL)
