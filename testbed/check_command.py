"""Runs `capq check` inside the test's process."""

import asyncio
from functools import partial

from click.testing import CliRunner

from capq.cli import main


async def check(*arguments):
    """Runs the command in a thread, since it has a loop of its own, and the replicas live on this one."""
    env = {"CAPQ_TOKEN": None, "CAPQ_CONFIG": None}
    arguments = ["check", *map(str, arguments)]
    invoke = partial(CliRunner().invoke, main, arguments, env=env, catch_exceptions=False)
    return await asyncio.get_running_loop().run_in_executor(None, invoke)
