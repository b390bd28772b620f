"""Runs the commands that call a broker."""

import asyncio
import json
import shlex

from click.testing import CliRunner

from capq.cli import main


class Commands:
    """Each method takes a line as a shell would split it, and then arguments that go as they are."""

    def __init__(self, stack, token=None):
        self._lab = stack.lab
        self._env = {"CAPQ_BROKER": stack.broker.address} | ({"CAPQ_TOKEN": token} if token else {})

    async def run(self, line, *arguments):
        """Returns the process of a command that must succeed."""
        process = self._lab.spawn(*shlex.split(line), *arguments, env=self._env)
        assert await process.exit_code() == 0, process.log
        return process

    async def output(self, line, *arguments):
        return (await self.run(line, *arguments)).output

    async def json(self, line, *arguments):
        return json.loads(await self.output(line, *arguments, "--json"))

    async def error(self, line, *arguments):
        """Returns the short message of a command that must fail. It runs in a thread, which is quicker."""
        words, env = [*shlex.split(line), *arguments], {"CAPQ_TOKEN": None} | self._env
        done = await asyncio.to_thread(CliRunner().invoke, main, words, env=env, catch_exceptions=False)
        assert done.exit_code in (1, 2)
        assert (done.stdout, len(done.stderr.splitlines()) <= 4) == ("", True), done.stderr
        return done.stderr
