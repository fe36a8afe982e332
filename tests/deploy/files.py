"""The deployment files, read as their own tools read them."""

import copy
import json
import re
import shlex
import shutil
import subprocess
from functools import reduce
from operator import getitem

import yaml

from tests.programs import program
from tests.support import ROOT

DOCKERFILE = ROOT / "docker" / "Dockerfile"
SLURM = ROOT / "cluster" / "slurm.sbatch"
VMS = ROOT / "cluster" / "vms.yaml"
PAGE = ROOT / "docs" / "deploy.md"
FILES = sorted(
    path
    for folder in ("docker", "cluster")
    for path in (ROOT / folder).rglob("*")
    if path.is_file() and not path.name.startswith(".env")
)


def instructions():
    """The Dockerfile's (instruction, argument) pairs."""
    lines = DOCKERFILE.read_text().replace("\\\n", " ").splitlines()
    return [tuple(line.split(maxsplit=1)) for line in lines if line and not line.startswith("#")]


def image_environment():
    settings = [word for name, argument in instructions() if name == "ENV" for word in shlex.split(argument)]
    return dict(setting.split("=", 1) for setting in settings)


def image_home_commands():
    """What the Dockerfile runs once it has become the user."""
    steps = instructions()
    return [
        argument for name, argument in steps[[name for name, _ in steps].index("USER") :] if name == "RUN"
    ]


def manifests():
    """The Kubernetes objects, by kind. The round trip gives each YAML alias a copy of its own."""
    files = sorted((ROOT / "cluster" / "kuberay").glob("*.yaml"))
    found = [json.loads(json.dumps(item)) for file in files for item in yaml.safe_load_all(file.read_text())]
    by_kind = {item["kind"]: item for item in found}
    assert len(by_kind) == len(found)
    return by_kind


def edited(document, path, value):
    """A copy with `value` at the dotted `path`; None removes the key."""
    document = copy.deepcopy(document)
    *parents, last = (int(key) if key.isdigit() else key for key in path.split("."))
    parent = reduce(getitem, parents, document)
    if value is None:
        del parent[last]
    else:
        parent[last] = value
    return document


def docker_folder(folder):
    """A copy of docker/ with new secrets, so that a test never reads or writes the user's own."""
    copied = shutil.copytree(ROOT / "docker", folder / "docker", ignore=shutil.ignore_patterns(".env*"))
    subprocess.run([copied / "make-env"], check=True, capture_output=True)
    return copied


def drawn_secrets(folder):
    return dict(re.findall(r"^(STACK_\w+)=(.*)$", (folder / ".env").read_text(), re.MULTILINE))


def compose_config(folder, *overrides):
    files = [f"--file={folder / name}" for name in ("compose.yaml", *overrides)]
    command = [program("docker-compose"), *files, "config", "--format=json"]
    return subprocess.run(command, env={"HOME": str(folder)}, capture_output=True, text=True)


def compose_stack(folder, *overrides):
    done = compose_config(folder, *overrides)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)
