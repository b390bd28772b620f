"""The Dockerfile, the Compose file and the systemd units, as far as they can go without an engine or init."""

import json
import os
import re
import shlex
import subprocess
import tomllib

import pytest
import yaml
from click.testing import CliRunner

from capq.cli import main
from testbed.outside.deployment import CONFIG_FOLDER, DEPLOY, longest_drain_s, settings_of, with_config_in
from testbed.outside.programs import require
from testbed.process import CAPQ

ROOT = DEPLOY.parent
DOCKERFILE = (DEPLOY / "Dockerfile").read_text()
UNITS = {role: DEPLOY / f"systemd/capq-{role}.service" for role in ("broker", "frontend")}
TOKENS = {"CAPQ_TOKEN": "one", "CAPQ_READ_TOKEN": "two"}


def compose_config(environment):
    command = [require("docker-compose"), "--profile=monitoring", "config", "--format=json"]
    inherited = {"PATH": os.environ["PATH"], "COMPOSE_DISABLE_ENV_FILE": "1"}
    return subprocess.run(
        command, cwd=DEPLOY / "compose", env=inherited | environment, capture_output=True, text=True
    )


def unit_settings(role):
    return dict(re.findall(r"^(\w+)=(.*)$", UNITS[role].read_text(), re.M))


def test_the_image_gets_all_that_the_wheel_is_made_of():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    about, wheel = project["project"], project["tool"]["hatch"]["build"]["targets"]["wheel"]
    needed = {"pyproject.toml", about["readme"], *about["license-files"], *wheel["sources"]}
    needed |= {wheel["hooks"]["custom"]["path"], *re.findall(r"--constraint (\S+)", DOCKERFILE)}
    extras = re.search(r"^ARG EXTRAS=(.*)", DOCKERFILE, re.M)[1].split(",")

    assert set(re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.M)) == needed
    assert set(extras) <= about["optional-dependencies"].keys()
    assert CliRunner().invoke(main, json.loads(re.search(r"^CMD (.*)", DOCKERFILE, re.M)[1])).exit_code == 0


def test_the_compose_file_starts_a_frontend_that_fits_its_broker():
    done = compose_config(TOKENS)
    assert (done.returncode, done.stderr) == (0, "")
    services = json.loads(done.stdout)["services"]
    volume, changes = services["broker"]["volumes"]

    broker, frontend = (
        settings_of(with_config_in(volume["source"], each["command"]), each["environment"])
        for each in (services["broker"], services["frontend"])
    )

    assert volume["target"] == CONFIG_FOLDER
    assert (changes["type"], changes["target"]) == ("volume", broker.broker.run_dir)
    assert f"-m 700 {broker.broker.run_dir}\n" in DOCKERFILE
    assert broker.pools
    assert (broker.broker.token, broker.broker.read_token, frontend.broker.token) == ("one", "two", "one")
    assert broker.broker.host == broker.broker.admin_host == frontend.frontend.host == "0.0.0.0"
    assert frontend.frontend.broker == f"broker:{broker.broker.port}"
    minutes, seconds = re.fullmatch(r"(\d+)m(\d+)s", services["frontend"]["stop_grace_period"]).groups()
    assert 60 * int(minutes) + int(seconds) > longest_drain_s(frontend)
    ports = {f"{name}:{port['target']}" for name, service in services.items() for port in service["ports"]}
    scraped = yaml.safe_load((DEPLOY / "monitoring/prometheus.yaml").read_text())["scrape_configs"]
    assert {target for job in scraped for target in job["static_configs"][0]["targets"]} <= ports


def test_the_compose_file_has_no_default_secret():
    done = compose_config({})

    assert done.returncode != 0
    assert "long random secret" in done.stderr


def test_systemd_accepts_the_units(tmp_path):
    for unit in UNITS.values():  # it checks that the program exists
        (tmp_path / unit.name).write_text(unit.read_text().replace("/opt/capq/bin/capq", f'"{CAPQ}"'))
        (tmp_path / unit.name).chmod(0o644)

    command = [require("systemd-analyze"), "verify", *(tmp_path / unit.name for unit in UNITS.values())]
    done = subprocess.run(command, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    assert "capq" not in done.stderr  # an unknown key is only a warning


@pytest.mark.parametrize("role", UNITS)
def test_the_command_of_a_unit_loads_its_file(role):
    unit = unit_settings(role)
    _, *arguments = shlex.split(unit["ExecStart"])

    config = settings_of(with_config_in(DEPLOY / "systemd", arguments), {"CAPQ_TOKEN": "one"})

    assert getattr(config, role).host == "0.0.0.0"
    if role == "frontend":
        assert int(unit["TimeoutStopSec"]) > longest_drain_s(config)
        assert config.frontend.run_dir == f"/run/{unit['RuntimeDirectory']}"
    else:
        assert config.broker.run_dir == f"/var/lib/{unit['StateDirectory']}"
