"""The command lines in deploy/, as the real CLI reads them."""

import os
from pathlib import Path
from unittest import mock

from capq.cli import main

DEPLOY = Path(__file__).resolve().parents[2] / "deploy"
CONFIG_FOLDER = "/etc/capq"


def with_config_in(folder, arguments):
    return [argument.replace(CONFIG_FOLDER, str(folder)) for argument in arguments]


def settings_of(arguments, environment):
    """The `Config` with which `capq ARGUMENTS` would start."""
    with mock.patch.dict(os.environ, environment, clear=True), mock.patch("capq.process.serve.run") as run:
        main(arguments, standalone_mode=False)
        return run.call_args.args[0].load()


def longest_drain_s(config):
    return config.frontend.drain_delay + config.frontend.drain_timeout
