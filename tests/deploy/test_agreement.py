"""The deployment files and their page agree with the package, and with each other."""

import importlib.metadata
import re
import shlex
import tomllib

import pytest
import typer.main
import yaml
from packaging.requirements import Requirement

import fairray
from fairray.cli import app
from fairray.errors import UserError
from tests.deploy.files import FILES, PAGE, SLURM, VMS, manifests
from tests.support import ROOT

# Ray's command line imports Serve, which warns.
pytestmark = pytest.mark.filterwarnings("ignore::pydantic.PydanticDeprecatedSince20")

TEXT = "\n".join(path.read_text() for path in [*FILES, PAGE])


def parse(command, words):
    """The parameters that a click command would be called with. Nothing is run."""
    while hasattr(command, "commands"):
        command, words = command.commands[words[0]], words[1:]
    return command.make_context(command.name, list(words)).params


def fairray_parameters(line):
    return parse(typer.main.get_command(app), shlex.split(line))


def ray_parameters(line):
    from ray.scripts.scripts import cli

    return parse(cli, shlex.split(line)[1:])


def examples(pattern):
    """The commands that the Slurm script or the page gives as examples."""
    text = SLURM.read_text() + "".join(re.findall(r"```sh\n(.*?)```", PAGE.read_text(), re.DOTALL))
    return re.findall(pattern + r"(?: +#.*)?$", text.replace("\\\n", " "), re.MULTILINE)


def ray_starts():
    services = [
        service
        for file in (ROOT / "docker").glob("compose*.yaml")
        for service in yaml.safe_load(file.read_text())["services"].values()
    ]
    vms = yaml.safe_load(VMS.read_text())
    lines = [re.sub(r"\$\{\w+:-(\w+)\}", r"\1", str(service.get("command"))) for service in services]
    lines += vms["head_start_ray_commands"] + vms["worker_start_ray_commands"]
    for cluster in (manifests()["RayCluster"]["spec"], manifests()["RayJob"]["spec"]["rayClusterSpec"]):
        for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
            lines.append("ray start " + " ".join(f"--{k}={v}" for k, v in group["rayStartParams"].items()))
    return [line for line in lines if line.startswith("ray ")]


def ray_versions(text):
    return set(re.findall(r"(?:rayVersion: \"?|\bray(?:\[.*?\])?==|\bray:|\bRay )(\d+\.\d+[.\d]*\d)", text))


def test_every_example_parses_and_sets_real_keys(job_file):
    lines = examples(r"(?:^fairray|sbatch .* cluster/slurm\.sbatch) (.*?)")
    assert len(lines) == 4
    for line in lines:
        fairray.load_job(job_file, fairray_parameters(line)["settings"] or [])


def test_the_launchers_commands_parse_and_name_its_file():
    files = [ray_parameters(line)["cluster_config_file"] for line in examples(r"^(ray .*?)")]
    assert [ROOT / file for file in files] == [VMS] * 3


def test_the_ray_jobs_entrypoint_loads_the_job_file_that_it_mounts(tmp_path):
    spec, files = manifests()["RayJob"]["spec"], manifests()["ConfigMap"]
    head = spec["rayClusterSpec"]["headGroupSpec"]["template"]["spec"]
    name, arguments = spec["entrypoint"].split(maxsplit=1)
    parameters = fairray_parameters(arguments)
    folder, _, file = str(parameters["job"]).rpartition("/")
    assert name == "fairray"
    assert head["volumes"] == [{"name": "job", "configMap": {"name": files["metadata"]["name"]}}]
    assert {"name": "job", "mountPath": folder, "readOnly": True} in head["containers"][0]["volumeMounts"]
    (tmp_path / file).write_text(files["data"][file])
    job = fairray.load_job(tmp_path / file, parameters["settings"])
    assert job.cluster.workers == spec["rayClusterSpec"]["workerGroupSpecs"][0]["maxReplicas"]


def test_every_ray_start_parses_and_keeps_training_off_the_head():
    starts = [ray_parameters(line) for line in ray_starts()]
    assert len(starts) == 9
    assert [start["num_cpus"] for start in starts if start["head"]] == [0, 0]


def test_a_wrong_option_or_key_would_be_found(job_file):
    with pytest.raises(Exception, match="No such option"):
        fairray_parameters("train job.yaml --workers 2")
    with pytest.raises(Exception, match="No such option"):
        ray_parameters("ray start --cpus=0")
    with pytest.raises(UserError, match="worker"):
        fairray.load_job(job_file, fairray_parameters("train job.yaml --set cluster.worker=2")["settings"])


def test_one_ray_version_stands_throughout():
    version = importlib.metadata.version("ray")
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (ray,) = (requirement for requirement in map(Requirement, declared) if requirement.name == "ray")
    assert version in ray.specifier
    assert ray_versions((ROOT / "constraints.txt").read_text()) == ray_versions(TEXT) == {version}


@pytest.mark.parametrize("stray", ['rayVersion: "2.9.0"', "ray[default]==2.9.0", "rayproject/ray:2.9.0-gpu"])
def test_another_ray_version_would_be_found(stray):
    assert ray_versions(stray) == {"2.9.0"}


def test_every_image_is_tagged_with_this_version():
    assert set(re.findall(r"\bfairray:(\d[\w.-]*\w)", TEXT)) == {
        f"{fairray.__version__}-{device}" for device in ("cpu", "cuda")
    }


def test_nothing_ends_processes_by_name():
    scripts = "\n".join(path.read_text() for path in FILES)
    assert not re.search(r"\bray stop|symmetric-run|pkill|killall", scripts)
