"""Small made-up downloads: tables, and pictures that all differ."""

import io
from functools import cache

import numpy as np
import pandas as pd
import yaml
from PIL import Image

from fairray import load_job


@cache
def encoded(seed, suffix):
    pixels, file = np.random.default_rng(seed).integers(0, 256, (8, 8, 3), np.uint8), io.BytesIO()
    Image.fromarray(pixels).resize((32, 32)).save(file, Image.registered_extensions()[suffix])
    return file.getvalue()


def picture(path, seed):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encoded(seed, path.suffix))


def table(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pd.DataFrame(columns).to_csv(path, index=False)
    return path


def cycle(values, rows=60):
    return [values[row % len(values)] for row in range(rows)]


def scans(folder, rows=60, **columns):
    """Three images of each patient, in rows.csv."""
    names = [f"scans/{row}.png" for row in range(rows)]
    for row, name in enumerate(names):
        picture(folder / name, row)
    own = {"image": names, "patient": [row // 3 for row in range(rows)], "sex": cycle("FFFMMM", rows)}
    return table(folder / "rows.csv", **own | columns)


def job_in(folder, *overrides, **data):
    usual = {"manifest": "rows.csv", "subject": "patient", "attributes": ["sex"], "text": None}
    (folder / "job.yaml").write_text(yaml.safe_dump({"data": usual | data}, sort_keys=False))
    return load_job(folder / "job.yaml", overrides)
