"""An export's numbers are the JSON's in every format, and users' text stays text."""

import csv
import json
import re
import subprocess
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree
from zipfile import ZipFile

import docx
import numpy as np
import pytest
from PIL import Image

import fairray
from fairray.experiments.comparison import compare_runs
from fairray.report.export.paper import paper_from
from fairray.report.export.source import read_source
from fairray.report.tables.table import Table, typeset
from fairray.storage.files import write_json
from fairray.storage.folder import RunFolder
from tests.evaluation.folders import write_arm, write_run
from tests.evaluation.simulation import SEVEN_GROUPS, Cohort, Method
from tests.formats.samples import unpack, work_in
from tests.programs import program
from tests.support import with_findings

NAMES = [r"a_b & 50% \input{x}", "<40", "≥70", "=1+1", "[$x$]--^^M#~", "Ελλάς Жен", "女性 हिन्दी"]
PRIVATE = {
    "name": r"\end{document} 100%",
    "data.manifest": "/private-folder/manifest.csv",
    "data.where": {"patient": "private-subject-00001"},
    "model": {"name": "tiny", "pretrained": "/private-folder/weights.pt"},
}


def counted(folder):
    """With the counts that reading a manifest adds."""
    counts = folder.summary().data
    skipped = {"rows": 3, "subjects": 2, "labels": {}, "attributes": {"age": {NAMES[0]: 3}}}
    counts |= {"manifest_rows": counts["rows"] + 3, "skipped": skipped | {"reasons": {"bad image": 3}}}
    folder.update_summary(data=counts, name=folder.job().name, warnings=["Row 7 is private-image-7.png."])
    return folder


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder, cohort = RunFolder(tmp_path_factory.mktemp("study")), Cohort(0, 400, SEVEN_GROUPS, names=NAMES)
    arms = [
        list(map(counted, write_arm(folder.path / arm, cohort, method, (0, 1), PRIVATE | own)))
        for arm, method, own in (
            ("control", Method(bias=1.5), {"fairness.lambda": 0}),
            ("candidate", Method(), {}),
        )
    ]
    write_json(folder.comparison_file, compare_runs(*arms))
    folder.update_summary(**arms[1][0].summary().to_dict(), kind="study")
    return folder


@pytest.fixture(scope="module")
def export(study, tmp_path_factory):
    return fairray.export_report(study.path, tmp_path_factory.mktemp("export"))


def rows_of(text):
    return list(csv.DictReader(text.splitlines()))


def tables_of(path):
    paper = paper_from(read_source(RunFolder(Path(path))))
    return {name: rows_of(table.csv()) for name, table in paper.tables.items()}, " ".join(
        paper.sections["Methods"]
    )


def holds(row, column, metrics, key):
    """Whether the cell and its interval's ends are exactly the JSON's."""
    cells = [
        float(row[name]) if row.get(name) else None for name in (column, f"{column} low", f"{column} high")
    ]
    metrics = metrics if isinstance(metrics, dict) else metrics.to_dict()
    return cells == [metrics[key], *(metrics.get(f"{key}_interval") or [None, None])]


def key_of(title):
    short = {"positive predictive value": "ppv", "negative predictive value": "npv"}
    return short.get(title.lower(), title.lower().replace(" ", "_"))


def word_rows(path):
    tables = docx.Document(path).tables
    return [[" ".join(cell.text.split()) for cell in row.cells] for table in tables for row in table.rows]


def test_each_groups_figures_are_the_jsons_in_csv_word_and_latex(study, export):
    stored, word = json.loads(study.comparison_file.read_text()), word_rows(export / "report.docx")
    for name in ("performance", "predictive-values"):
        rows = rows_of((export / f"tables/{name}.csv").read_text("utf-8-sig"))
        latex = (export / f"tables/{name}.tex").read_text().replace(r"\ensuremath{-}", "-").replace("~", " ")
        assert len(rows) == (5 if name == "performance" else 4) * len(NAMES)
        for row in rows:
            group, key, cells = row["Group"].removeprefix("'"), key_of(row["Measure"]), []
            for arm in ("control", "candidate", "change"):
                own = stored[arm]["groups"][group]
                assert holds(row, arm.title(), own, key)
                cells.append([100 * number for number in (own[key], *own[f"{key}_interval"])])
            texts = [line[2:5] for line in word if line[:2] == [group, str(stored["counts"][group])]]
            (printed,) = (
                line
                for line in ([cell.replace("\N{MINUS SIGN}", "-") for cell in line] for line in texts)
                if list(map(float, re.findall(r"-?\d+\.\d+", " ".join(line))))
                == pytest.approx([number for cell in cells for number in cell], abs=0.0501)
            )
            assert " & ".join(printed) in latex


def test_names_stay_text_and_nothing_private_leaves(export):
    assert set(NAMES) <= {line[0] for line in word_rows(export / "report.docx")}
    assert "'=1+1" in {row["Group"] for row in rows_of((export / "tables/cohort.csv").read_text("utf-8-sig"))}
    assert set(NAMES) <= set(ElementTree.parse(export / "plots/03-groups-by-age.svg").getroot().itertext())
    with ZipFile(export / "report.docx") as word:
        contents = [word.read(name) for name in word.namelist()]
    contents += [file.read_bytes() for file in export.rglob("*.*")]
    assert not any(b"private-" in content for content in contents)


def test_each_plot_is_in_three_formats(export):
    names = {file.stem for file in (export / "plots").iterdir()}
    assert "05-calibration-by-age" in names and len(
        docx.Document(export / "report.docx").inline_shapes
    ) == len(names)
    for name in names:
        with Image.open(export / f"plots/{name}.png") as image:
            assert image.width == 2400 and round(image.info["dpi"][0]) == 300
        assert (export / f"plots/{name}.pdf").read_bytes().startswith(b"%PDF")
        assert ElementTree.parse(export / f"plots/{name}.svg").getroot().tag.endswith("svg")


@pytest.mark.slow
@pytest.mark.parametrize(("engine", "greek"), [("pdflatex", "[U+0395][U+03BB]"), ("lualatex", "Ελλάς")])
def test_the_latex_compiles_and_prints_hostile_names_as_they_are(export, tmp_path, engine, greek):
    options = [
        "-no-shell-escape",
        "-halt-on-error",
        "-interaction=nonstopmode",
        f"-output-directory={tmp_path}",
    ]
    done = subprocess.run([program(engine), *options, "report.tex"], cwd=export, capture_output=True)
    assert done.returncode == 0, done.stdout[-2000:]
    printed = subprocess.check_output(
        [program("pdftotext"), "-layout", tmp_path / "report.pdf", "-"], text=True
    )
    cohort = printed[printed.index("The cohort by split") : printed.index("The labels in each group")]
    assert PRIVATE["name"] in printed and greek in cohort
    for name in NAMES[:5]:
        assert name.replace(" ", "") in cohort.replace(" ", "")


def test_an_export_replaces_nothing_and_names_what_it_cannot_export(study, export, command, tmp_path):
    before = (export / "report.docx").read_bytes()
    assert "not an empty folder" in command("report", study.path, "--export", export, status=2)
    assert (export / "report.docx").read_bytes() == before
    assert "holds no run" in command("report", export, "--export", "new", status=2)
    assert "part of" in command("report", study.path / "control/seed-0", "--export", "new", status=2)
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(("classes", "labelled"), [(2, True), (3, True), (2, False)])
def test_a_runs_tables_hold_its_metrics_whatever_its_task(tmp_path, classes, labelled):
    cohort = Cohort(1, 150, classes=classes)
    cohort.codes[:5] = -1
    run = counted(write_run(tmp_path, cohort.train(Method(), labelled), resamples=100))
    (tables, methods), stored = tables_of(tmp_path), json.loads(run.metrics_file.read_text())["test"]
    groups = {"All rows": stored, **stored["attributes"]["age"]["groups"]}
    assert sum(int(row["Rows"]) for row in tables["performance"][1:]) == stored["count"]
    for name in ["performance", *["predictive-values"] * labelled, *["classes"] * (classes > 2)]:
        for row in (row for row in tables[name] if row["Group"] != "(missing)"):
            own = groups[row["Group"]]["by_class"][row["Class"]] if "Class" in row else groups[row["Group"]]
            titles = [title.removesuffix(" low") for title in row if title.endswith(" low")]
            assert len(titles) == 4 and all(holds(row, title, own, key_of(title)) for title in titles)
    gap, age = "eodds" if labelled else "recall_gap", stored["attributes"]["age"]
    assert holds(tables["gaps"][0], "Estimate", age, gap)
    assert float(tables["gaps"][0]["Chance limit"]) == age[f"{gap}_floor"]["p95"]
    assert ("confusion" in tables, "thresholds" in tables) == (labelled, labelled and classes == 2)
    assert "disjoint by image only" in methods and ("Hardt" in methods) == labelled


def test_a_collapsed_model_is_said_to_be_before_any_table(tmp_path):
    rows = Cohort(1, 100).train(Method())
    run = counted(write_run(tmp_path, replace(rows, scores=rows.scores * 0 + 0.5), resamples=100))
    paper = paper_from(read_source(run))
    assert paper.sections["Read this first"][0].startswith("The model has collapsed")
    (gaps,) = paper.tables["gaps"].blocks()
    assert list(map(typeset, gaps.lines[1][:2])) == ["Error-rate gap", "not estimable"]


def two_arms(path, control, candidate, control_settings=(), settings=()):
    runs = [
        [counted(write_run(path / arm / "seed-0", rows, own))]
        for arm, rows, own in (("control", control, control_settings), ("candidate", candidate, settings))
    ]
    write_json((folder := RunFolder(path)).comparison_file, compare_runs(*runs))
    folder.update_summary(**runs[1][0].summary().to_dict(), kind="study")
    return folder


def test_a_perfect_rate_gets_no_interval_without_width(tmp_path):
    rows = Cohort(1, 150).train(Method())
    perfect = replace(rows, scores=np.where(rows.attributes["age"].codes == 0, rows.labels, rows.scores))
    folder = two_arms(tmp_path, perfect, perfect, {"fairness.lambda": 0})
    name, stored = next(iter(folder.comparison().control.groups.items()))
    assert stored.auc_interval == [1, 1]
    assert stored.sensitivity_interval == pytest.approx([0.025 ** (1 / stored.patients.cases), 1])
    table = paper_from(read_source(folder)).tables["performance"]
    own = [
        list(map(typeset, line[2:5])) for block in table.blocks() for line in block.lines if line[0] == name
    ]
    assert own[0] == ["100.0", "100.0", "0.0"] and "no interval is given" in table.note
    for row in rows_of(table.csv()):
        assert bool(row["Control low"]) == (
            row["Group"] != name or row["Measure"] not in ("AUC", "balanced accuracy")
        )


def test_the_methods_say_what_differs_between_the_arms_and_that_one_seed_judges_no_method(tmp_path):
    cohort = Cohort(1, 150)
    settings = {"fairness": {"method": "refit", "max_loss": 0.01, "attributes": {"age": 2}}}
    settings |= {"train.tower_learning_rate": 3e-6, "model.train_image": 1}
    two_arms(tmp_path, cohort.train(Method()), cohort.train(Method()), {"fairness.lambda": 0}, settings)
    methods = tables_of(tmp_path)[1]
    for words in (
        "(the last block of the image tower",
        "1e-05 (3e-06 inside the towers)",
        "groups of age (weight 2)",
        "chosen among 0, 0.016, ",
        "cost over 1 point of",
        "which was set at the prevalence",
        "In an arm without a refitted last layer, it gave the best balanced accuracy",
        "about these models, and not about the method",
    ):
        assert words in methods


def test_a_wide_table_is_continued_and_loses_no_column():
    table = Table("Wide", ["Group", *["Site"] * 16], [["a", *range(16)]])
    assert [cell for block in table.blocks() for cell in block.lines[0][1:]] == list(range(16))
    assert list(rows_of(table.csv())[0].values()) == ["a", *map(str, range(16))]


def test_the_first_releases_folders_give_the_figures_that_they_stored(tmp_path, monkeypatch):
    sample = work_in(unpack("release-1.tar.xz", tmp_path), monkeypatch)
    tables, _ = tables_of("finished")
    assert holds(tables["performance"][0], "AUC", RunFolder(sample / "finished").metrics()["test"], "auc")
    for name in ("study", "search"):
        (tables, methods), stored = tables_of(name), RunFolder(sample / name).comparison()
        assert all(
            holds(tables["comparison"][0], arm.title(), getattr(stored, arm), "gap")
            for arm in ("control", "change")
        )
        assert "Bonferroni" not in methods and "predictive-values" not in tables
    assert [row["Outcome"] for row in tables["trials"]] == ["control", "winner", "stopped early"]
    RunFolder(sample / "search").update_summary(winner=None)
    tables, methods = tables_of("search")
    assert "No trial qualified" in methods and "comparison" not in tables
    with pytest.raises(fairray.UserError, match="not finished"):
        fairray.export_report("interrupted", "new")


@pytest.mark.slow
def test_a_study_of_findings_in_folds_accounts_for_every_row(make_job, manifest, tmp_path):
    recipe = ("train.epochs=0", "fairness.method=balanced_rows", "comparison.seeds=1", "comparison.folds=2")
    job = make_job(
        *with_findings(manifest, tmp_path), *recipe, "evaluation.threshold={lesion: specificity=0.8}"
    )
    stored = fairray.study(job, tmp_path / "study", local=True)
    tables, methods = tables_of(tmp_path / "study")
    rows = tables["cohort"][0]
    assert int(rows["Fold 1"]) + int(rows["Fold 2"]) == int(rows["All"]) == stored.count == 400
    assert sum(int(row["Fold 2"]) for row in tables["flow"] if "split" in row["Step"]) == 400
    assert {row["Attribute"] for row in tables["gaps"]} == {"sex", "clinic", "sex & clinic"}
    # Neither arm errs on this finding, so the change's interval has no width, and is left out.
    tint, last = stored.findings["<b>tint"], tables["gaps"][-1]
    assert tint.change.gap_interval == [0, 0] and holds(last, "Change", {"gap": 0}, "gap")
    assert holds(last, "Control", tint.control, "gap")
    decided, labelled = (
        next(
            row
            for row in tables[name]
            if (row["Finding"], row["Group"]) == ("lesion", next(iter(stored.counts)))
        )
        for name in ("confusion", "labels-by-group")
    )
    assert float(decided["True positives"]) + float(decided["False negatives"]) == int(
        labelled["Label positive"]
    )
    assert "Each of 2 random folds" in methods and "specificity of at least 80%" in methods
