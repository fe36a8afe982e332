"""The compose files, as Compose itself resolves them."""

import re
import subprocess

import pytest

from tests.deploy.files import compose_config, compose_stack, docker_folder, drawn_secrets, edited

pytestmark = pytest.mark.slow


@pytest.fixture
def folder(tmp_path):
    return docker_folder(tmp_path)


def exposures(stack, secrets):
    for name, service in stack["services"].items():
        if "network_mode" in service or any(
            p.get("host_ip") != "127.0.0.1" for p in service.get("ports", [])
        ):
            yield f"{name} is published beyond loopback"
        for key, value in service["environment"].items():
            if re.search("PASSWORD|SECRET|TOKEN|KEY", key) and value not in secrets:
                yield f"{name} has a default {key}"
        if any(secret in str(service.get("command")) for secret in secrets):
            yield f"{name} has a secret in its command line"
        if not re.search(r":\d+\.\d+", service["image"]):
            yield f"{name} has an unpinned image"


@pytest.mark.parametrize("overrides", [(), ("compose.cuda.yaml",)])
def test_nothing_is_exposed(folder, overrides):
    stack = compose_stack(folder, *overrides)
    assert list(exposures(stack, drawn_secrets(folder).values())) == []
    assert {name for name, service in stack["services"].items() if "ports" in service} == {
        "head",
        "mlflow",
        "storage",
    }


def test_an_exposure_would_be_found(folder):
    stack, secrets = compose_stack(folder), list(drawn_secrets(folder).values())
    for path, value, finding in [
        ("head.ports.0.host_ip", None, "head is published beyond loopback"),
        ("worker.network_mode", "host", "worker is published beyond loopback"),
        ("database.environment.POSTGRES_PASSWORD", "mlflow", "database has a default POSTGRES_PASSWORD"),
        ("mlflow.command.2", secrets[0], "mlflow has a secret in its command line"),
        ("database.image", "postgres:latest", "database has an unpinned image"),
    ]:
        assert list(exposures(edited(stack, f"services.{path}", value), secrets)) == [finding]


def test_it_refuses_to_start_without_any_one_secret(folder):
    complete = (folder / ".env").read_text()
    assert len(drawn_secrets(folder)) == 6
    for name, secret in drawn_secrets(folder).items():
        (folder / ".env").write_text(complete.replace(secret, ""))
        done = compose_config(folder)
        assert done.returncode != 0 and name in done.stderr and "run docker/make-env" in done.stderr


def test_secrets_are_new_private_and_never_replaced(folder, tmp_path):
    first, other = drawn_secrets(folder), drawn_secrets(docker_folder(tmp_path / "other"))
    assert len({*first.values(), *other.values()}) == 2 * len(first)
    assert (folder / ".env").stat().st_mode & 0o077 == 0
    subprocess.run([folder / "make-env"], check=True, capture_output=True)
    assert drawn_secrets(folder) == first


def test_with_cuda_every_service_of_ours_uses_the_image_that_is_built(folder):
    services = compose_stack(folder, "compose.cuda.yaml")["services"]
    assert services["head"]["build"]["args"] == {"DEVICE": "cuda"}
    ours = {service["image"] for service in services.values() if service["image"].startswith("fairray")}
    assert ours == {services["head"]["image"]}


def test_compose_would_find_an_unknown_key(folder):
    (folder / "wrong.yaml").write_text("services: {head: {shm: 4gb}}")
    done = compose_config(folder, "wrong.yaml")
    assert done.returncode != 0 and "shm" in done.stderr
