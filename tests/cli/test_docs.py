"""What the manual shows has to be true."""

import re
import sys
from functools import reduce
from pathlib import Path

import anyio
import pytest

from capq.config.schema import Config
from capq.config.sources import Override, Sources

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())

    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_configurations_shown_load(tmp_path):
    shown = [block for page in PAGES for block in blocks(page, "yaml") if re.search("^pools:", block, re.M)]
    assert shown
    for block in shown:
        (tmp_path / "capq.yaml").write_text(block)
        environment = {name: f"value-of-{name}" for name in re.findall(r"\$\{(\w+)", block)}
        assert Sources(tmp_path / "capq.yaml", environment=environment).load().pools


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
