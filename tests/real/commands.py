"""Runs outside programs to their end."""

import os
import subprocess
from pathlib import Path

import anyio

ROOT = Path(__file__).resolve().parents[2]


async def attempt(*command, cwd=None):
    """Returns the finished process. The loop keeps turning meanwhile, since mock replicas live on it."""
    # Under a hook, git's variables would point a git command at the developer's repository.
    env = {
        name: value
        for name, value in os.environ.items()
        if name not in ("GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE")
    }
    command = [str(part) for part in command]
    return await anyio.run_process(command, stdin=subprocess.DEVNULL, check=False, cwd=cwd, env=env)


async def run(*command, cwd=None):
    """Returns the output of a command that must succeed."""
    done = await attempt(*command, cwd=cwd)
    assert done.returncode == 0, f"{command} exited with {done.returncode}:\n{done.stderr.decode()}"
    return done.stdout.decode()
