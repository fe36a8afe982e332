"""Finds the programs that .ci/tools installs."""

import os
import shutil
from pathlib import Path

from tests.support import ROOT, require

TOOLS = Path(os.environ.get("FAIRRAY_TOOLS") or ROOT / ".tools").absolute()


def program(name):
    """Its path. Where it is missing, the test fails in CI and is skipped elsewhere."""
    path = shutil.which(name, path=os.pathsep.join([str(TOOLS / "bin"), os.environ["PATH"], "/usr/sbin"]))
    require(path, f"{name} is not installed: run `make tools`")
    return path
