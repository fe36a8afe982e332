"""The built wheel, installed outside the checkout. Its dependencies are borrowed from this environment."""

import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.slow


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source = tmp_path_factory.mktemp("source")
    shutil.copytree(ROOT / "fairray", source / "fairray", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    run(sys.executable, "-m", "build", cwd=source)
    return next(source.glob("dist/*.whl"))


def test_it_holds_every_file_of_the_package(wheel):
    files = {path for path in ROOT.glob("fairray/**/*") if path.is_file() and "__pycache__" not in path.parts}
    packed = {ROOT / name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert packed == files and ROOT / "fairray/py.typed" in packed


def test_its_demo_shows_a_gap_falling_on_data_that_it_calls_simulated(wheel, tmp_path):
    run(sys.executable, "-m", "venv", "clean", cwd=tmp_path)
    python, fairray = tmp_path / "clean/bin/python", tmp_path / "clean/bin/fairray"
    run(python, "-m", "pip", "install", "--no-deps", "--no-index", wheel, cwd=tmp_path)
    (packages,) = tmp_path.glob("clean/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert run(python, "-c", "import fairray; print(fairray.__file__)", cwd=tmp_path).startswith(
        str(packages)
    )
    assert run(fairray, "--version", cwd=tmp_path).split() == wheel.name.split("-")[:2]

    printed = run(fairray, "demo", cwd=tmp_path)
    assert "Verdict: improved" in printed and "simulated" in printed
    assert "Simulated data" in (tmp_path / "runs/demo-study/report.html").read_text()
