"""A command in a Ray job, without Ray: only the job's environment tells it so."""

import json
import pickle
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest

import fairray
from fairray import RunFolder, UserError
from fairray.cli import main
from fairray.cluster.ray_tune import _run_trial
from fairray.errors import WITHHELD, WorkerFailure, quoted, withheld, withholding
from fairray.experiments.executor import Executor
from fairray.experiments.search.proposals import propose
from fairray.experiments.search.space import resolve_search
from fairray.experiments.search.trials import Search
from fairray.storage.locations import Remote
from tests.data.hospital import cycle, job_in, picture, scans, table
from tests.data.test_image_stores import write_zip
from tests.data.test_sources import write_tar
from tests.storage.conftest import uri  # noqa: F401
from tests.support import FROZEN, sets

SECRET = "Zebedee"
IN_A_JOB = "RAY_JOB_CONFIG_JSON_ENV_VAR", json.dumps({"metadata": {"job_submission_id": "job-1"}})
TINY = {"model": {"name": "tiny", "pretrained": "random"}, "train": {"epochs": 1, "batch_size": 18}}
USUAL = {"text": "note", "label": "ill", "prompts": {"no": "healthy", "yes": "ill"}}


@pytest.fixture
def run(capfd, monkeypatch, tmp_path):
    """Returns all that the command printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *arguments: None)
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "tmp"))
    scans(tmp_path, ill=cycle(["no", "yes"]), note=cycle(["clear", "a spot"]), age=cycle([40, 70]))

    def run(*arguments, status, in_a_job=True):
        with monkeypatch.context() as patch, pytest.raises(SystemExit) as exited:
            patch.setattr(sys, "argv", ["fairray", *map(str, arguments)])
            patch.setenv(IN_A_JOB[0], IN_A_JOB[1] if in_a_job else "{}")
            main()
        log = "".join(capfd.readouterr())
        assert exited.value.code == status, log
        return log

    return run


def training(out="run", **data):
    job_in(Path(), **USUAL | data)
    with Path("job.yaml").open("a") as file:
        file.writelines(f"{key}: {json.dumps(section)}\n" for key, section in TINY.items())
    return "train", "job.yaml", "--local", "--out", out, *sets(*FROZEN, "evaluation.resamples=100")


def kept(log):
    return re.search(r"What was withheld is in (.*?)(, on the node .*)?\.$", log, re.MULTILINE)[1]


def put(column, value, rows=3, **data):
    cells = pd.read_csv("rows.csv", dtype=str)
    cells.loc[rows, column] = value
    cells.to_csv("rows.csv", index=False)
    return data


def without_a_header():
    Path("rows.csv").write_text(f"{SECRET}.png,7,F,no,notes {SECRET}\n" * 3)
    return {}


def near_the_title():
    Path("rows.csv").write_text(Path("rows.csv").read_text().replace("patient", f"patient {SECRET}"))
    return {}


def in_two_splits():
    put("part", cycle(["train"] * 3 + ["val"] * 3 + ["test"] * 3), slice(None))
    return put("patient", SECRET, split="part", rows=[3, 6])


def beside_a_similar_file():
    picture(Path(f"scans/{SECRET}.jpg"), 99)
    return put("image", f"{SECRET}.png")


def no_picture():
    Path(f"{SECRET}.png").write_text(SECRET)
    return put("image", f"{SECRET}.png")


def in_two_folders():
    for seed, folder in enumerate(("one", "two")):
        picture(Path(folder, f"{SECRET}.png"), seed)
    return put("image", f"{SECRET}.png", images=["one", "two"])


def twice_in_a_zip():
    with zipfile.ZipFile("scans.zip", "w") as archive, pytest.warns(UserWarning, match="Duplicate"):
        for content in ("one", "two"):
            archive.writestr(f"{SECRET}.png", content)
    return put("image", f"{SECRET}.png", images="scans.zip")


def among_archives(name, pattern):
    Path("packed").mkdir()
    Path("packed", name).write_text("cut")
    return {"images": f"packed/{pattern}"}


def with_a_bad_report():
    Path(f"{SECRET}.txt").write_bytes(b"\0\1\0")
    return put("note", f"{SECRET}.txt", text={"file": "note"})


def joined(patients, races):
    table(Path("people.csv"), patient=patients, race=races)
    attributes = {"race": {"column": "race", "map": {"a": ["a"], "b": ["b"]}}}
    join = {"table": "people.csv", "keys": ["patient"], "unmatched": "stop", "repeated": "stop"}
    return {"join": [join], "attributes": attributes}


def sharded(*names, content=b"{}"):
    write_tar(Path("shard.tar"), dict.fromkeys(names, content))
    return {"manifest": "shard.tar"}


def in_a_zip_of_tables():
    write_zip(Path("rows.zip"), {f"{SECRET}.csv": b"", "other.csv": b""})
    return {"manifest": "rows.zip"}


def in_a_workbook():
    book = openpyxl.Workbook()
    book.active.title = SECRET
    book.save("rows.xlsx")
    return {"manifest": "rows.xlsx", "sheet": "rows"}


def rewritten(name, write):
    put("ill", SECRET)
    write(pd.read_csv("rows.csv", dtype=str), name)
    return {"manifest": name}


def as_fairvlmed(summary=None, **arrays):
    Path("fair/Training").mkdir(parents=True)
    np.savez(f"fair/Training/data_{SECRET}.npz", glaucoma=0, gender=0, note="clear", **arrays)
    if summary:
        Path("fair/data_summary.csv").write_text(summary)
    return {"manifest": "fair", "subject": None, "label": "glaucoma", "attributes": ["race"]}


PATIENTS = list(range(20))
# Each makes the data bad, and has words that the log is still to hold.
FAULTS = {
    "label": (lambda: put("ill", f"ask {SECRET}"), "column ill, row 5"),
    "marks in a cell": (lambda: put("ill", f"\ufdd1{SECRET}\ufdd0\n{SECRET}"), "column ill, row 5"),
    "number": (
        lambda: put("age", SECRET, attributes={"age": {"column": "age", "bins": [50]}}),
        "column age, row 5",
    ),
    "split": (lambda: put("part", SECRET, split="part"), "column part, row 5"),
    "subject": (in_two_splits, "column patient, row 5"),
    "pattern": (lambda: put("image", SECRET, columns={"n": {"of": "image", "pattern": "[0-9]"}}), "row 5"),
    "filter": (lambda: put("sex", SECRET, where={"sex": ["X"]}), "no row has ['x'] in column sex"),
    "list": (
        lambda: put("note", SECRET, label=None, prompts={}, findings_in="note", findings=["x"]),
        "never",
    ),
    "header": (without_a_header, "no column 'image'"),
    "title": (near_the_title, "no column 'patient'"),
    "absent image": (beside_a_similar_file, "column image, row 5"),
    "bad image": (no_picture, "not a readable image"),
    "two images": (in_two_folders, "which differ"),
    "zip of images": (twice_in_a_zip, "pack the archive again"),
    "cut zip": (lambda: among_archives(f"{SECRET}.zip", "*.zip"), "not one whole zip"),
    "cut tar": (lambda: among_archives(f"{SECRET}.tar", "*.tar"), "uncompressed tar"),
    "no archive": (lambda: among_archives(f"{SECRET}.png", "*"), "matches no folder"),
    "report": (with_a_bad_report, "column note, row 5"),
    "keys": (lambda: joined([SECRET], ["a"]), "none of the keys"),
    "key": (lambda: put("patient", SECRET) | joined(PATIENTS, cycle("ab", 20)), "column patient, row 5"),
    "conflict": (lambda: joined([*PATIENTS, 0], [*cycle("ab", 20), SECRET]), "(row 22)"),
    "joined cell": (lambda: joined(PATIENTS, [*cycle("ab", 19), SECRET]), "people.csv, column race, row 21"),
    "sample twice": (lambda: sharded(f"{SECRET}.json", f"./{SECRET}.json"), "twice"),
    "sample": (lambda: sharded(f"{SECRET}.json", content=b"["), "not one JSON object"),
    "zip of tables": (in_a_zip_of_tables, "holds 2 files"),
    "sheet": (in_a_workbook, "no sheet 'rows'"),
    "parquet": (lambda: rewritten("rows.parquet", pd.DataFrame.to_parquet), "column ill, row 4"),
    "gzip": (lambda: rewritten("rows.csv.gz", pd.DataFrame.to_csv), "column ill, row 5"),
    "npz code": (lambda: as_fairvlmed(race=9), "race is"),
    "npz array": (lambda: as_fairvlmed(race=[1, 2]), "race is not one number"),
    "npz file": (lambda: as_fairvlmed("filename,use\nother.npz,training\n", race=0), "has no row for 1"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_jobs_log_gives_the_place_and_the_runs_folder_the_cells(run, fault, tmp_path):
    spoil, place = FAULTS[fault]
    command = training(**spoil())
    at_a_terminal = run(*command, status=2, in_a_job=False).partition("Error: ")[2]
    assert SECRET in at_a_terminal and not re.search("withheld|[\ufdd0\ufdd1]", at_a_terminal)
    assert not Path("run").exists()

    log = run(*command, status=2)
    assert SECRET.lower() not in log.lower() and place in log.rpartition("\nError: ")[2]
    assert Path(kept(log)).parent == tmp_path / "run/private" and at_a_terminal in Path(kept(log)).read_text()
    assert not list(Path("tmp").glob("job-1*"))


def test_a_warnings_cells_reach_neither_the_log_nor_mlflow_and_a_refused_job_leaves_its_folder_usable(
    run, monkeypatch, tmp_path
):
    (store := tmp_path / "records").mkdir()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{store}/mlflow.db")
    command = training(label=None, prompts={}, findings_in="note", findings=["a spot"])
    put("patient", "1.2E+15")
    run(*command, status=2)
    put("patient", SECRET)
    put("note", f"a spot; seen by {SECRET}")
    log = run(*command, status=0)
    assert f"Warning: Column note also lists {WITHHELD}" in log and "Epoch 1" in log and SECRET not in log
    assert f"also lists clear, seen by {SECRET}" in Path(kept(log)).read_text()

    command = training("here", label=None, prompts={}, findings_in="note", findings=["a spot"])
    # Of so few patients, MLflow would otherwise get no page at all.
    command = [*command, "--set", "tracking.smallest_group=1"]
    assert f"also lists clear, seen by {SECRET}" in run(*command, status=0, in_a_job=False)
    records = {path: path.read_bytes() for path in store.rglob("*") if path.is_file()}
    warned = {path.name for path, content in records.items() if b"also lists" in content}
    assert {"run.json", "report.html"} < warned and SECRET.encode() not in b"".join(records.values())


def test_check_withholds_a_joins_keys_and_python_gets_them_even_in_a_job(run, monkeypatch):
    put("patient", SECRET)
    table(Path("people.csv"), patient=PATIENTS, race=cycle("ab", 20))
    training(join=[{"table": "people.csv", "keys": ["patient"], "unmatched": "skip"}])
    log = run("check", "job.yaml", "--json", status=0)
    assert SECRET not in log and SECRET in Path(kept(log)).read_text()
    monkeypatch.setenv(*IN_A_JOB)
    assert fairray.check("job.yaml")["joins"][0]["unmatched"]["first_keys"] == [f"patient '{SECRET}'"]


def test_a_bucket_gets_the_cells_and_a_strangers_folder_does_not(run, uri):  # noqa: F811
    put("ill", SECRET)
    for _ in range(2):
        place = kept(run(*training(uri), status=2))
        assert place.startswith(f"{uri}/private/") and SECRET.encode() in Remote.at(place).read("")
    place = Path(kept(run(*training("scans"), status=2)))
    assert (
        place.parent.name == "tmp"
        and place.stat().st_mode & 0o077 == 0
        and not Path("scans/private").exists()
    )


def test_what_libraries_print_and_raise_is_kept_from_the_log(tmp_path, monkeypatch, job_file):
    program = """
import logging, os, sys, threading, warnings
import fairray.cli, fairray.experiments.workspace

def read_dataset(*arguments, secret=os.environ["SECRET"]):
    warnings.warn(f"warned {secret}")
    logging.getLogger("library").error("logged %s", secret)
    os.write(2, f"compiled {secret}".encode())
    (thread := threading.Thread(target=int, args=[f"thread {secret}"])).start(), thread.join()
    float(f"raised {secret}")

fairray.experiments.workspace.read_dataset = read_dataset
fairray.cli.main()
"""
    monkeypatch.setenv(*IN_A_JOB)
    monkeypatch.setenv("SECRET", SECRET)
    command = [sys.executable, "-c", program, "train", job_file, "--local", "--out", tmp_path]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 1 and "\nError: an unexpected ValueError in <string>, line" in done.stdout
    private = Path(kept(done.stdout)).read_text()
    assert SECRET not in done.stdout and "in read_dataset" in private
    assert all(f"{how} {SECRET}" in private for how in ("warned", "logged", "compiled", "thread", "raised"))


@pytest.mark.parametrize("private", [False, True])
def test_a_trials_failure_is_recorded_without_cells_and_rays_log_in_the_folder_has_them(run, private, capfd):
    training(**put("ill", SECRET))
    search = Search(resolve_search(fairray.load_job("job.yaml")), RunFolder(Path("search").absolute()))
    search.folder.path.mkdir()
    search.add(propose(search))
    failure = _run_trial({"trial": 0}, search, Executor, private)["failure"]
    assert f"column ill, row 5 ({WITHHELD})" in failure and str(search.folder.ray_log) in failure
    assert SECRET not in failure + "".join(capfd.readouterr()) and SECRET in search.folder.ray_log.read_text()


def test_an_error_from_another_process_is_withheld_where_it_arrives():
    for error in (UserError(f"row 2 ({quoted(SECRET)})"), WorkerFailure.of(KeyError(SECRET))):
        sent, whole = pickle.dumps(error), []
        assert pickle.loads(sent).args == (str(error),) and SECRET in str(error)
        with withholding(whole.append):
            assert str(pickle.loads(sent)) == withheld(error) and SECRET not in withheld(error)
        assert whole == [str(error)]
