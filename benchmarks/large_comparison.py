"""How the time of `fairray compare` grows with the rows of two tables, from the files to the verdict.

python -m benchmarks.large_comparison [--rows 1000000]
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from fairray import compare_tables


def seconds(rows: int) -> float:
    random = np.random.default_rng(0)
    ill, group, sex = random.integers(2, size=(3, rows))
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, name) for name in ("old.csv", "new.csv")]
        for file, bias in zip(files, (0.6, 0), strict=True):
            risk = 1 / (1 + np.exp(1 - 2 * ill - bias * group - random.normal(size=rows)))
            table = pd.DataFrame({"ill": ill, "group": group, "sex": sex, "risk": risk})
            table.to_csv(file, index_label="scan")
        began = time.process_time()
        compare_tables(*files, key="scan", label="ill", score="risk", attribute=["group", "sex"])
        return time.process_time() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    rows = parser.parse_args().rows
    tenth, whole = seconds(rows // 10), seconds(rows)
    print(f"{rows:,} rows: {whole:.0f} s of one core, {whole / tenth:.1f} times a tenth of them")


if __name__ == "__main__":
    main()
