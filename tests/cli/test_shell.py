"""Completion, and commands that start at once."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from capq.cli import main
from testbed.outside.programs import require
from testbed.process import CAPQ
from testbed.sockets import ReservedPort

PAGE = (Path(__file__).parents[2] / "docs/configuration.md").read_text()
SERVER_LIBRARIES = {
    "pydantic",
    "aiohttp",
    "anyio",
    "yaml",
    "grpc",
    "dns",
    "kubernetes_asyncio",
    "opentelemetry",
}


def test_the_documented_line_makes_bash_complete():
    (line,) = re.findall(r"`(eval .*bash_source.*)`", PAGE)
    script = f'{line}; COMP_WORDS=(capq ch); COMP_CWORD=1; _capq_completion capq; echo "${{COMPREPLY[*]}}"'
    path = f"{CAPQ.parent}{os.pathsep}{os.environ['PATH']}"

    done = subprocess.run(
        [require("bash"), "-c", script], env=os.environ | {"PATH": path}, capture_output=True
    )

    assert done.stdout.split() == [b"check"], done.stderr


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("capq replica reg", "register"),
        ("capq serve --cap", "--capacity"),
        ("capq check --config c", "file"),
        ("capq frontend --run-dir r", "dir"),
        ("capq frontend --on-broker-loss w", "wait"),
    ],
)
def test_each_shell_is_offered_commands_flags_files_and_choices(shell, typed, offered):
    words = typed.split()
    current = words[-1] if shell == "fish" else str(len(words) - 1)
    env = {"_CAPQ_COMPLETE": f"{shell}_complete", "COMP_WORDS": typed, "COMP_CWORD": current}

    assert offered in re.split(r"[,\s]", CliRunner().invoke(main, env=env, prog_name="capq").output)


def imported_by(*arguments):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "capq.cli", *arguments], capture_output=True
    )
    return set(re.findall(r"\| +(\w+)$", done.stderr.decode(), re.M))


def test_help_and_status_import_no_library_of_the_servers():
    port = ReservedPort()
    for_help, for_status = imported_by("--help"), imported_by("status", "--broker", port.address)
    for_others = [imported_by(*line.split(), "--broker", port.address) for line in ("usage", "key create a")]
    port.close()

    assert "click" in for_help
    assert for_help.isdisjoint({*SERVER_LIBRARIES, "h2", "rich", "asyncio"})
    assert "h2" in for_status
    assert for_status.union(*for_others).isdisjoint({*SERVER_LIBRARIES, "sqlalchemy"})
