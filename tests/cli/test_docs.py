"""What the manual shows has to be true."""

import re
import shlex
import sys
from functools import reduce
from pathlib import Path

import anyio
import click
import pytest

from capq.cli import main
from capq.config.schema import Config
from capq.config.sources import Override, Sources
from testbed.outside.deployment import settings_of

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings], file


def test_the_configurations_shown_load(tmp_path):
    shown = [block for page in PAGES for block in blocks(page, "yaml") if re.search("^pools:", block, re.M)]
    assert shown
    for block in shown:
        (tmp_path / "capq.yaml").write_text(block)
        environment = {name: f"value-of-{name}" for name in re.findall(r"\$\{(\w+)", block)}
        assert Sources(tmp_path / "capq.yaml", environment=environment).load().pools


def shown_commands():
    """The arguments of each `capq` command in a block of shell."""
    text = "".join(block for page in PAGES for block in blocks(page, "sh")).replace("\\\n", " ")
    lines = re.findall(r"^(?:\w+=\S+ )*(?:\./)?capq ([^&>|\n]*)", text, re.M)
    return [shlex.split(line, comments=True) for line in lines]


@pytest.mark.parametrize("arguments", shown_commands(), ids=" ".join)
def test_a_command_shown_is_understood(arguments, tmp_path, monkeypatch):
    """Other tests run each kind of command. These name hosts that do not exist."""
    monkeypatch.chdir(tmp_path)
    for name in filter(re.compile(r"[\w-]+\.(yaml|jsonl)").fullmatch, arguments):
        Path(name).touch()
    command, rest = main, arguments
    while isinstance(command, click.Group):
        command, rest = command.get_command(click.Context(command), rest[0]), rest[1:]

    with command.make_context(arguments[0], rest.copy()):  # raises for an unknown flag or a bad value
        if arguments[0] in ("serve", "broker", "frontend"):
            assert settings_of(arguments, {})


def test_the_timers_and_limits_shown_are_the_defaults():
    rows = re.findall(r"^\| `(\w+\.[\w.]+)` \| (\d[^|]*) \|", (ROOT / "docs/guarantees.md").read_text(), re.M)
    assert len(rows) > 20
    for key, shown in rows:
        path = tuple(key.split("."))
        config = Sources(flags=[Override(path, shown, key)], environment={}).load()
        assert reduce(getattr, path, config) == reduce(getattr, path, Config()), key


@pytest.mark.anyio
async def test_the_python_example_runs(lab):
    stack = await lab.stack()
    (example,) = blocks(ROOT / "docs/python-client.md", "python")

    done = await anyio.run_process(
        [sys.executable, "-c", example.replace("127.0.0.1:7771", stack.broker.address)]
    )

    assert b"choices" in done.stdout
    assert len(stack.replica.arrivals) == 1
