import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from fairray.objective import FairnessPenalty, compiler, samples
from fairray.objective.penalty import Cases
from tests.objective.scores import findings

CALLER = """
from callee import number
from compiler import compiled

@compiled
def double():
    return 2 * number()

print(double(), len(double.stats.cache_hits))
"""


@pytest.fixture
def run(tmp_path):
    """Runs a package of compiled code in a new process; gives its result, and whether it came from disk."""
    shutil.copy(compiler.__file__, tmp_path)
    (tmp_path / "caller.py").write_text(CALLER)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    environment |= {"HOME": str(tmp_path / "home"), "XDG_CACHE_HOME": str(tmp_path / "home/cache")}

    def run(number):
        callee = f"from compiler import compilable\n@compilable\ndef number(): return {number}"
        (tmp_path / "callee.py").write_text(callee)
        command = [sys.executable, "-B", str(tmp_path / "caller.py")]
        return tuple(map(int, subprocess.check_output(command, env=environment).split()))

    return run


@pytest.mark.slow
def test_code_comes_from_disk_until_a_file_that_it_calls_changes(run):
    assert [run(1), run(1), run(2)] == [(2, 0), (2, 1), (4, 0)]


@pytest.mark.slow
@pytest.mark.parametrize(("blocked", "hits"), [(["__pycache__"], 1), (["__pycache__", "home"], 0)])
def test_folders_that_cannot_be_written_are_passed_over(run, tmp_path, blocked, hits):
    for name in blocked:  # A file in the folder's place stops even root.
        Path(tmp_path, name).touch()
    assert [run(1), run(1)] == [(2, 0), (2, hits)]


def test_a_pickled_penalty_gives_the_same_bits_in_several_threads():
    penalty, batches = FairnessPenalty(), [findings(2, 300, seed) for seed in range(8)]
    expected = [penalty.solve_cases(*batch).gradients for batch in batches]
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(pickle.loads(pickle.dumps(penalty)).solve_cases, *zip(*batches, strict=True))
    np.testing.assert_array_equal([solved.gradients for solved in found], expected)


def test_the_layout_of_the_input_changes_nothing_and_is_not_compiled_for():
    (scores, cases), penalty = findings(3, 50), FairnessPenalty()
    expected = penalty.solve_cases(scores, cases)
    cases.masses.flags.writeable = False
    groups = np.asfortranarray(cases.groups, np.int8)
    found = penalty.solve_cases(np.asfortranarray(scores), Cases(groups, cases.labels, cases.masses))
    np.testing.assert_allclose(found.gradients, expected.gradients, atol=1e-12)
    assert [len(vars(samples)[name].signatures) for name in ("_split", "_collect")] == [1, 1]
