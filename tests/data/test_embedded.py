"""Images inside Parquet files."""

import pickle

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fairray import UserError, check, init_job
from fairray.data.manifest import load_dataset
from tests.data.hospital import cycle, encoded, job_in, scans

ILL = {"findings": ["label"]}
CELLS = {
    "records": lambda n: {"bytes": encoded(n, ".png"), "path": f"{n}.png"},
    "no paths": lambda n: {"bytes": encoded(n, ".png"), "path": None},
    "bytes": lambda n: encoded(n, ".png"),
    "no bytes": lambda n: {"bytes": None, "path": f"scans/{n}.png"},
}


@pytest.fixture
def rows(tmp_path):
    return pd.read_csv(scans(tmp_path, label=cycle("01")))


def packed(path, rows, cell=CELLS["records"]):
    path.parent.mkdir(parents=True, exist_ok=True)
    columns = rows.to_dict("list") | {"image": list(map(cell, rows.index))}
    pq.write_table(pa.table(columns), path, row_group_size=7)
    return path


@pytest.mark.parametrize("form", CELLS)
def test_they_give_the_data_of_loose_files(tmp_path, rows, form):
    expected = load_dataset(job_in(tmp_path, **ILL)).fingerprint()
    init_job(packed(tmp_path / "rows.parquet", rows, CELLS[form]), tmp_path / "drafted.yaml")
    dataset = load_dataset(job_in(tmp_path, **ILL, manifest="rows.parquet"))
    assert dataset.fingerprint() == expected
    assert pickle.loads(pickle.dumps(dataset.store)).read(dataset.images[33]) == encoded(33, ".png")
    assert check(tmp_path / "drafted.yaml")["labels"] == {"0": 30, "1": 30}


@pytest.mark.parametrize("manifest", ["set", "set/data", "set/data/*.parquet"])
def test_several_files_keep_the_splits_that_they_are_named_for(tmp_path, rows, manifest):
    for n, name in enumerate(["test-0", "train-0", "train-1", "validation-0"]):
        packed(tmp_path / f"set/data/{name}.parquet", rows[15 * n :][:15])
    dataset = load_dataset(job_in(tmp_path, **ILL, manifest=manifest))
    assert dataset.splits.values() == ["test"] * 15 + ["train"] * 30 + ["validation"] * 15
    assert list(map(dataset.store.read, dataset.images)) == [encoded(n, ".png") for n in range(60)]


def test_files_with_no_validation_split_are_divided_anew(tmp_path, rows):
    packed(tmp_path / "set/train-0.parquet", rows[:45])
    packed(tmp_path / "set/test-0.parquet", rows[45:])
    init_job(tmp_path / "set", tmp_path / "drafted.yaml")
    found = check(tmp_path / "drafted.yaml")
    assert [split["rows"] for split in found["splits"].values()] == [36, 12, 12]
    assert any("splits are drawn anew" in each for each in found["warnings"])


def test_an_empty_cell_is_a_bad_image(tmp_path, rows):
    packed(tmp_path / "rows.parquet", rows, lambda n: CELLS["records"](n) if n else None)
    with pytest.raises(UserError, match=r"row 1 \('image/1'\): the cell holds no image"):
        check(job_in(tmp_path, **ILL, manifest="rows.parquet"))


def test_a_column_of_names_beside_them_still_names_files(tmp_path, rows):
    packed(tmp_path / "rows.parquet", rows.assign(file=rows.image))
    dataset = load_dataset(job_in(tmp_path, **ILL, manifest="rows.parquet", image="file"))
    assert dataset.store.location == tmp_path
