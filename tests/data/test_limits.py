"""Files beyond each limit are refused by a process that could not hold what they would unpack to."""

import gzip
import io
import json
import os
import struct
import subprocess
import sys
import zipfile
import zlib

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.lib import format as npy
from PIL import Image

from fairray import UserError, check, load_image, load_job
from tests.data.test_decoding import GREY, dicom, npz, saved
from tests.support import require

UNDER_A_CAP = """
import json, pathlib, resource, sys
import fairray, psutil, pyarrow
from fairray.data.images import dicom
from fairray.data.tables import workbook
from fairray.data.tables.table import read_table

cap = psutil.Process().memory_info().data + 256 * 2**20
resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
readers = {"image": fairray.load_image, "job": fairray.load_job, "table": lambda at: read_table(at, ["id"])}
messages = {}
for path in pathlib.Path(sys.argv[1]).iterdir():
    try:
        readers[path.name.partition("-")[0]](path)
    except fairray.UserError as error:
        messages[path.name] = str(error)
assert pyarrow.default_memory_pool().max_memory() <= 64 * 2**20, "measuring a file took more than its limit"
print(json.dumps(messages))
"""


def png_that_claims(side):
    content = saved(GREY, "PNG")
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


def zipped(name, pieces):
    with (
        zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive,
        archive.open(name, "w") as member,
    ):
        for piece in pieces:
            member.write(piece)
    return file.getvalue()


@pytest.mark.slow
def test_each_limit_is_refused_under_a_cap_on_memory(tmp_path):
    require(sys.platform == "linux", "only Linux enforces the cap")
    npy.write_array_header_1_0(
        header := io.BytesIO(), {"descr": "<f8", "fortran_order": False, "shape": (10**5,) * 2}
    )
    aliases = "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 10}]\n" for n in range(12))
    files = {
        "image-wide.png": (png_that_claims(9000), "80,000,000 pixels"),
        "image-wider.png": (png_that_claims(100_000), "80,000,000 pixels"),
        "image-array.npz": (zipped("scan.npy", [header.getvalue()]), "80,000,000 pixels"),
        "image-scan.dcm": (dicom(GREY, Rows=60_000, Columns=60_000), "80,000,000 pixels"),
        "image-strip.png": (saved(Image.new("L", (5000, 2)), "PNG"), "200 times the other"),
        "table-cell.csv": (b"id\n1\n" + b"x" * (2**20 + 1), "row 3: a cell is over the limit of 1 MB"),
        "table-cell.jsonl": (b'{"id": "' + b"x" * (2**20 + 1) + b'"}', "a cell is over the limit of 1 MB"),
        "table-line.jsonl": (b'{"id": "' + b"x" * 2**24, "16 MB a line"),
        "table-columns.csv": (b"id" + b",x" * 20_000, "16,384 columns"),
        "table-book.xlsx": (zipped("sheet.xml", [bytes(2**20)] * 300), "would unpack to 300 MB"),
        "table-rows.zip": (zipped("rows.csv", [bytes(2**20)] * 300), "would unpack to 300 MB"),
        "table-rows.csv.gz": (gzip.compress(bytes(2**20)) * 1500, "over the limit of 200 times"),
        "job-aliases.yaml": (aliases.encode(), "50,000 values"),
        "job-deep.yaml": (b"[" * 100_000, "20 levels"),
        "job-long.yaml": (b"#" * 2**20, "256 kB"),
    }
    for name, (content, _) in files.items():
        (tmp_path / name).write_bytes(content)
    # Parquet stores a repeated cell once.
    repeated = pd.Categorical.from_codes(np.zeros(8000, dtype=int), ["x" * 2**19])
    pd.DataFrame({"id": repeated}).to_parquet(tmp_path / "table-repeats.parquet")
    cells = pa.table({"id": pa.chunked_array([pa.array(["x" * 2**16] * 100)] * 80)})
    packed = {"compression": "zstd", "store_schema": False}
    pq.write_table(cells, tmp_path / "table-coded.parquet", **packed)
    pq.write_table(
        cells.rename_columns(["note"]).append_column("id", [np.arange(8000)]),
        tmp_path / "table-unread.parquet",
        **packed,
    )
    delta = {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}
    pq.write_table(cells, tmp_path / "table-starts.parquet", **packed, **delta)
    rows = pa.table({"id": pa.chunked_array([np.zeros(10**6, np.int8)] * 30)})
    pq.write_table(rows, tmp_path / "table-many.parquet", **packed)
    files |= {path.name: (None, "over the limit of 200 times") for path in tmp_path.glob("*.parquet")}
    environment = os.environ | {"ARROW_DEFAULT_MEMORY_POOL": "system"}
    done = subprocess.run([sys.executable, "-c", UNDER_A_CAP, tmp_path], capture_output=True, env=environment)
    assert done.returncode == 0, done.stderr.decode()
    messages = json.loads(done.stdout)
    for name, (_, limit) in files.items():
        assert name in messages[name] and limit in messages[name]


class Payload:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.mkdir, (str(self.marker),)


def test_npz_yaml_and_templates_run_no_code(make_job, tmp_path):
    marker = tmp_path / "ran"
    (tmp_path / "scan.npz").write_bytes(npz(scan=np.full((2, 2), Payload(marker))))
    (tmp_path / "job.yaml").write_text(f"data: !!python/object/apply:os.mkdir ['{marker}']")
    with pytest.raises(UserError, match="never loaded"):
        load_image(tmp_path / "scan.npz")
    with pytest.raises(UserError, match="a mapping of keys"):
        load_job(tmp_path / "job.yaml")
    with pytest.raises(UserError, match=r"no column 'note\.__class__'"):
        check(make_job("data.text={note.__class__}"))
    assert not marker.exists()
