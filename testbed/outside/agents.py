"""The real Claude Code and Codex, each with an empty home and with nothing to reach but capq."""

import asyncio
import contextlib
import json
import os
import signal
import subprocess
from typing import NamedTuple

from scripts.cache import AGENTS
from testbed.outside.programs import require_folder, skip_or_fail
from testbed.sockets import LOOPBACK, ReservedPort

PATIENCE_S = 120
BRIEF_INSTRUCTIONS = "Answer in one short sentence."


class Outcome(NamedTuple):
    exit_code: int
    said: str  # Its last message.
    log: str


class Agent:
    """It works in `folder`. Each `ask` is a new session that runs until the model has no more to say."""

    program_pattern: str
    route: str

    def __init__(self, directory, url, key):
        programs = sorted((require_folder(AGENTS) / "node_modules").glob(self.program_pattern))
        self._program = programs[0] if programs else skip_or_fail(f"npm has no {self.program_pattern} here")
        self._url, self._key = url, key
        self._home, self._scratch, self.folder = directory / "home", directory / "tmp", directory / "work"
        for folder in (self._home, self._scratch, self.folder):
            folder.mkdir()

    async def _run(self, arguments, env):
        output, errors = self._home / "output", self._home / "errors"
        with contextlib.closing(ReservedPort()) as nowhere, output.open("w") as out, errors.open("w") as err:
            # The proxy refuses every connection, so the agent is offline also on a machine that is not.
            offline = dict.fromkeys(["HTTP_PROXY", "HTTPS_PROXY"], f"http://{nowhere.address}")
            env = env | offline | {"NO_PROXY": LOOPBACK, "PATH": os.environ["PATH"]}
            process = await asyncio.create_subprocess_exec(
                self._program,
                *arguments,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                cwd=self.folder,
                env=env | {"HOME": str(self._home), "TMPDIR": str(self._scratch)},
                process_group=0,
            )
            try:
                await asyncio.wait_for(process.wait(), PATIENCE_S)
            finally:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
                await process.wait()
        return Outcome(process.returncode, output.read_text().strip(), errors.read_text()[-4000:])


class ClaudeCode(Agent):
    program_pattern = "@anthropic-ai/claude-code-*/claude"
    route = "/v1/messages"

    @staticmethod
    def shell_call(command):
        """Gives the name and the arguments of the tool call that runs a command."""
        return "Bash", json.dumps({"command": command})

    async def ask(self, model, task, *, is_brief=False, context_tokens=None):
        """With `is_brief`, its prompt is short enough for the small model."""
        env = {"ANTHROPIC_BASE_URL": self._url, "ANTHROPIC_AUTH_TOKEN": self._key, "ANTHROPIC_MODEL": model}
        env["CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC"] = "1"
        if context_tokens:
            env["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] = str(context_tokens)
            env["CLAUDE_CODE_MAX_OUTPUT_TOKENS"] = str(context_tokens // 8)
        brief = ["--bare", "--system-prompt", BRIEF_INSTRUCTIONS, "--tools", ""] if is_brief else []
        return await self._run([*brief, "--print", task], env)


class Codex(Agent):
    program_pattern = "@openai/codex-*/vendor/*/bin/codex"
    route = "/v1/responses"

    @staticmethod
    def shell_call(command):
        """Gives the name and the arguments of the tool call that runs a command."""
        return "exec_command", json.dumps({"cmd": command})

    async def ask(self, model, task, *, is_brief=False, context_tokens=None):
        """With `is_brief`, its prompt is short enough for the small model."""
        settings = {"model": model, "model_provider": "capq"}
        provider = {"name": "capq", "base_url": f"{self._url}/v1", "env_key": "CAPQ_KEY"}
        settings |= {f"model_providers.capq.{name}": value for name, value in provider.items()}
        settings |= {"check_for_update_on_startup": False, "analytics.enabled": False}
        if context_tokens:
            settings["model_context_window"] = context_tokens
        if is_brief:
            instructions = self._home / "instructions.md"
            instructions.write_text(BRIEF_INSTRUCTIONS)
            settings["model_instructions_file"] = str(instructions)
            settings |= {"include_permissions_instructions": False, "include_environment_context": False}
            settings["skills.include_instructions"] = False
        (self._home / ".codex").mkdir(exist_ok=True)
        lines = [f"{name} = {json.dumps(value)}\n" for name, value in settings.items()]
        (self._home / ".codex/config.toml").write_text("".join(lines))
        return await self._run(["exec", "--skip-git-repo-check", task], {"CAPQ_KEY": self._key})
