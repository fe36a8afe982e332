"""The VM launcher's file, through the checks that `ray up` makes before it contacts anything."""

import jsonschema
import pytest
import yaml

from tests.deploy.files import VMS, edited

CONFIG = yaml.safe_load(VMS.read_text())


def prepared(config):
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = prepare_config(config)
    validate_config(config)
    return config


def test_ray_accepts_it_and_adds_no_command_of_its_own():
    config = prepared(CONFIG)
    commands = [command for key in config if key.endswith("_commands") for command in config[key]]
    assert commands == CONFIG["head_start_ray_commands"] + CONFIG["worker_start_ray_commands"]
    assert config["max_workers"] == len(CONFIG["provider"]["worker_ips"])


def test_its_jobs_server_is_on_loopback_behind_a_token():
    assert CONFIG["auth_mode"] == "token"
    assert "--dashboard-host=127.0.0.1" in CONFIG["head_start_ray_commands"][0]


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("start_commands", []),
        ("docker.run_option", []),
        ("auth_mode", "none"),
        ("docker.run_options", "--init"),
    ],
)
def test_a_mistake_would_be_found(path, value):
    with pytest.raises(jsonschema.ValidationError):
        prepared(edited(CONFIG, path, value))
