"""What can be known of the image without building it."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sysconfig
import tomllib
import venv

import pytest
import requests
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.deploy.files import image_environment, image_home_commands, instructions
from tests.support import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def arguments(instruction):
    return [argument for name, argument in instructions() if name == instruction]


def copied():
    return {source for argument in arguments("COPY") for source in shlex.split(argument)[:-1]}


def files_in(folder):
    found = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(folder) for path in found}


def test_it_runs_as_a_numbered_user_who_is_not_root():
    assert re.fullmatch(r"[1-9]\d*:[1-9]\d*", arguments("USER")[-1])


def test_it_has_a_cpu_and_a_cuda_variant_on_one_pinned_python():
    base, *stages = arguments("FROM")
    assert re.fullmatch(r"python:3\.\d+\.\d+-slim-\w+ AS base", base)
    assert stages == ["base AS torch-cpu", "base AS torch-cuda", "torch-${DEVICE}"]


def test_the_cuda_variant_finds_the_driver_where_gke_mounts_it():
    steps = instructions()
    own = steps[steps.index(("FROM", "base AS torch-cuda")) : steps.index(("FROM", "torch-${DEVICE}"))]
    assert ("ENV", "LD_LIBRARY_PATH=/usr/local/nvidia/lib64") in own


def test_all_that_it_asks_pip_for_is_pinned():
    installs = re.findall(r"pip install [^&\n]*", "\n".join(arguments("RUN")))
    assert len(installs) == 4
    assert all(re.search(r"--constraint constraints\.txt|install \w+==[\d.]+ *$", one) for one in installs)
    (extra,) = re.findall(r"'\.\[(\w+)\]'", installs[-1])
    needed = PROJECT["dependencies"] + PROJECT["optional-dependencies"][extra]
    pinned = re.findall(r"^(\S+)==", (ROOT / "constraints.txt").read_text(), re.MULTILINE)
    names = {canonicalize_name(Requirement(line).name) for line in needed}
    assert names - set(map(canonicalize_name, pinned)) == set()


def test_the_builder_is_sent_what_it_copies_and_no_more():
    rules = [line for line in (ROOT / ".dockerignore").read_text().splitlines() if not line.startswith("#")]
    assert rules[0] == "*"
    assert {rule[1:] for rule in rules if rule.startswith("!")} == copied()
    assert all((ROOT / source).exists() for source in copied())


@pytest.mark.slow
def test_its_install_gives_the_whole_package_from_what_is_copied(tmp_path):
    """In a new environment that borrows this one's other packages, to spare gigabytes of torch."""
    context, prefix = tmp_path / "context", tmp_path / "environment"
    context.mkdir()
    for source in copied():
        (shutil.copytree if (ROOT / source).is_dir() else shutil.copy)(ROOT / source, context / source)
    venv.create(prefix, symlinks=True)
    (packages,) = prefix.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    (install,) = (command for command in arguments("RUN") if "'.[" in command)
    start = shlex.join(json.loads(*arguments("CMD")))
    done = subprocess.run(
        ["bash", "-c", f'pip() {{ python -m pip "$@"; }}; {install} && {prefix}/bin/{start}'],
        cwd=context,
        env=os.environ | {"PATH": f"{prefix}/bin:{os.environ['PATH']}", "PYTHONPATH": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Usage: fairray" in done.stdout
    assert files_in(packages / "fairray") == files_in(ROOT / "fairray")


def test_ray_finds_no_reason_to_ask_where_it_runs(tmp_path, monkeypatch):
    from ray._common.usage import usage_lib

    def asks():
        config = usage_lib.get_cluster_config_to_report(str(tmp_path / "ray_bootstrap_config.yaml"))
        return "asked" in (config.cloud_provider or "")

    monkeypatch.setattr(usage_lib, "get_cloud_from_metadata_requests", lambda: "asked")
    assert asks()
    for command in image_home_commands():
        subprocess.run(command, shell=True, cwd=tmp_path, check=True)
    assert not asks()
    assert arguments("WORKDIR")[-1] == image_environment()["HOME"]


def test_rays_one_report_has_nowhere_to_go(monkeypatch):
    from ray._common.usage import usage_lib

    monkeypatch.setattr(os, "environ", image_environment())
    assert not usage_lib.usage_stats_enabled()
    with pytest.raises(requests.exceptions.MissingSchema):
        requests.Request("POST", usage_lib._usage_stats_report_url()).prepare()
