"""Time and memory to read, validate and split a large manifest, images aside.

    python benchmarks/data_table.py [--rows 1000000] [--format csv]
    python benchmarks/data_table.py --rows 400000 --joined

Every row has an image name and a note of its own. What checking the images would find is made up, and
all the rest is `fairray.check`. Each measurement has a new process, whose imports are counted.
With --joined, the rows come from four tables, with 14 findings, a made column and a filter.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

JOB = """
data:
  manifest: rows.{suffix}
  text: note
  label: ill
  subject: patient
  attributes: {{sex: sex, race: race, age: {{column: age, bins: [50, 60, 70]}}}}
  prompts: {{no: healthy, yes: ill}}
"""
JOINED_JOB = """
data:
  manifest: images.csv
  join:
    - {{table: splits.csv, keys: dicom_id}}
    - {{table: labels.csv, keys: [subject_id, study_id]}}
    - {{table: admissions.csv, keys: subject_id, repeated: commonest}}
  columns: {{shelf: {{of: subject_id, pattern: "^[0-9]{{2}}"}}}}
  where: {{view: [PA, AP]}}
  image: "p{{shelf}}/p{{subject_id}}/s{{study_id}}/{{dicom_id}}.jpg"
  text: null
  subject: subject_id
  split: split
  attributes: {{sex: sex, race: race, age: {{column: age, bins: [50, 60, 70]}}}}
  findings: {findings}
  uncertain: left_out
  unmentioned: negative
"""


def write_joined(folder: Path, rows: int) -> None:
    import numpy as np
    import pandas as pd

    random, numbers, findings = np.random.default_rng(0), np.arange(rows), [f"finding {n}" for n in range(14)]
    ids = {"subject_id": 10**7 + numbers // 6, "study_id": 5 * 10**7 + numbers // 2}
    images = pd.DataFrame({"dicom_id": [random.bytes(20).hex("-", 4) for _ in numbers], **ids})
    marks = random.choice(["", "1.0", "0.0", "-1.0"], (14, len(images[::2])), p=[0.7, 0.2, 0.05, 0.05])
    races = random.choice(["ASIAN", "BLACK", "HISPANIC", "WHITE", "UNKNOWN"], rows)
    tables = {
        "images": images.assign(view=random.choice(["PA", "AP", "LATERAL"], rows, p=[0.5, 0.45, 0.05])),
        "splits": images.assign(split=np.array(["train"] * 8 + ["validate", "test"])[numbers // 6 % 10]),
        "labels": images[::2][[*ids]].assign(**dict(zip(findings, marks, strict=True))),
        "admissions": images[["subject_id"]].assign(
            race=np.where(random.random(rows) < 0.02, races, races[numbers // 6]),
            sex=random.choice(["F", "M"], rows)[numbers // 6],
            age=random.integers(18, 92, rows)[numbers // 6],
        ),
    }
    for name, table in tables.items():
        table.sample(frac=1, random_state=0).to_csv(folder / f"{name}.csv", index=False)
    (folder / "job.yaml").write_text(JOINED_JOB.format(findings=findings))
    print(f"{rows:,} rows from four tables")


def write(folder: Path, rows: int, suffix: str) -> None:
    import numpy as np
    import pandas as pd

    random, numbers = np.random.default_rng(0), pd.Series(np.arange(rows))
    patients = numbers // 2
    table = pd.DataFrame(
        {
            "image": "scans/" + numbers.astype(str) + ".png",
            "patient": patients.astype(str).str.zfill(8),
            "note": "Seen again, no change to the optic disc; pressure within range at visit "
            + numbers.astype(str),
            "ill": random.choice(["no", "yes", "Yes"], rows),
            "sex": random.choice(["female", "male"], rows)[patients],
            "race": random.choice(["Asian", "Black", "black ", "White", "Unknown"], rows)[patients],
            "age": random.integers(180, 950, rows) / 10,
        }
    )
    path = folder / f"rows.{suffix}"
    if suffix == "jsonl":
        table.to_json(path, orient="records", lines=True)
    else:
        (table.to_csv if suffix == "csv" else table.to_parquet)(path, index=False)
    (folder / "job.yaml").write_text(JOB.format(suffix=suffix))
    print(f"{rows:,} rows, {path.stat().st_size / 1e6:.0f} MB of {suffix}")


def measure(folder: Path) -> None:
    began = time.perf_counter()
    from unittest.mock import patch

    import numpy as np

    import fairray
    from fairray.data.images.picture import EIGHT_BITS
    from fairray.data.images.survey import SKETCH_SIZE, Survey

    def survey(store: object, names: np.ndarray, *others: object) -> Survey:
        digests = np.random.default_rng(0).integers(2**63, size=len(names), dtype=np.uint64)
        faults, scalings = (np.array([text], dtype=object).repeat(len(names)) for text in ("", EIGHT_BITS))
        sketches = np.zeros((len(names), SKETCH_SIZE), np.float16)
        return Survey(
            faults, digests, digests, scalings, np.full(len(names), 200), np.empty((0, 2), int), sketches
        )

    no_copies = patch("fairray.data.checks.copied_pairs", return_value=[])
    with patch("fairray.data.manifest.survey_images", survey), no_copies:
        found = fairray.check(fairray.load_job(folder / "job.yaml"))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print({name: split["rows"] for name, split in found["splits"].items()})
    seconds = time.perf_counter() - began
    print(f"{seconds:.1f} s, {time.process_time():.1f} s of CPU, {peak / 1e9:.2f} GB at most")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--format", choices=["csv", "parquet", "jsonl"], default="csv")
    parser.add_argument("--joined", action="store_true")
    parser.add_argument("--step", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.step:
        with tempfile.TemporaryDirectory() as folder:
            for step in ("write", "measure"):
                subprocess.run([sys.executable, *sys.argv, "--step", step, folder], check=True)
    elif options.step[0] == "write" and options.joined:
        write_joined(Path(options.step[1]), options.rows)
    elif options.step[0] == "write":
        write(Path(options.step[1]), options.rows, options.format)
    else:
        measure(Path(options.step[1]))


if __name__ == "__main__":
    main()
