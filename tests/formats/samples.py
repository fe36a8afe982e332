"""Packs and unpacks a sample: a folder of what one release stored, with the data and jobs that made it."""

import contextlib
import json
import sqlite3
import tarfile
from pathlib import Path

# Stands for the folder in which the sample is unpacked.
PLACE = "/SAMPLE"
TEXT_FILES = (".yaml", ".json", ".md", ".html", ".csv")


def pack(folder, archive):
    move(folder, str(folder), PLACE)
    with tarfile.open(archive, "x:xz", preset=9) as packed:
        packed.add(folder, "sample", filter=anonymous)


def anonymous(member):
    member.uid, member.gid, member.uname, member.gname, member.mtime = 0, 0, "", "", 0
    return None if "/." in member.name else member


def unpack(name, scratch):
    with tarfile.open(Path(__file__).with_name(name)) as archive:
        archive.extractall(scratch, filter="data")
    move(folder := scratch / "sample", PLACE, str(folder))
    return folder


def work_in(folder, monkeypatch):
    """With the sample's records as the MLflow store."""
    monkeypatch.chdir(folder)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{folder}/mlflow.db")
    return folder


def move(folder, old, new):
    """Jobs and records hold absolute paths."""
    for path in folder.rglob("*"):
        if path.suffix in TEXT_FILES and old in (text := path.read_text()):
            path.write_text(text.replace(old, new))
    with contextlib.closing(sqlite3.connect(folder / "mlflow.db")) as records:
        dump = "\n".join(records.iterdump()).replace(old, new)
    (folder / "mlflow.db").unlink()
    with contextlib.closing(sqlite3.connect(folder / "mlflow.db")) as records:
        records.executescript(dump)


def read(path):
    return json.loads(Path(path).read_text())
