"""Each way to get capq, from a copy of the source and with nothing of the development environment."""

import asyncio
import fcntl
import re
import shutil
import signal
import sys
import tomllib
import zipfile

import psutil
import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from testbed.canned import TEXT
from testbed.outside.programs import require
from testbed.prompts import chat
from testbed.waiting import eventually
from tests.real.commands import ROOT, attempt, run

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(900)]

DEMO = ("demo", "--port", 0, "--broker-port", 0, "--admin-port", 0)
SOURCE_ROOTS = ("protos", "common", "broker", "frontend", "app")
FORM = "common/capq/config/form.py"
# The pins keep a new release of a dependency from failing these tests.
PINNED = ("--constraints", ROOT / "requirements-dev.txt")


@pytest.fixture(scope="module")
async def clone(anyio_backend, tmp_path_factory):
    """The working tree, uncommitted changes included, as a repository with a space in its path."""
    clone = tmp_path_factory.mktemp("source") / "a clone"
    shutil.copytree(ROOT, clone, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    git = [require("git"), "-C", clone, "-c", "user.name=capq", "-c", "user.email=capq@example.com"]
    await run(*git, "init")
    await run(*git, "add", ".")
    await run(*git, "commit", "--no-gpg-sign", "--no-verify", "--message", "Snapshot")
    return clone


@pytest.fixture(scope="module")
def bare_clone(clone, tmp_path_factory):
    """It compiles only one module, which saves minutes. `./check` builds all of them in the same way."""
    copy = shutil.copytree(clone, tmp_path_factory.mktemp("bare") / clone.name)
    project = copy / "pyproject.toml"
    project.write_text(re.sub(r"(?ms)^modules = \[$.*?^\]", f'modules = ["{FORM}"]', project.read_text()))
    return copy


@pytest.fixture(scope="module")
async def wheel(clone, tmp_path_factory):
    """Built by way of the source distribution, which is thereby tested too."""
    dist = tmp_path_factory.mktemp("dist")
    await run(require("uv"), "build", "--python", sys.executable, "--out-dir", dist, clone)
    (wheel,) = dist.glob("*.whl")
    return wheel


@pytest.fixture
def use(monkeypatch, tmp_path):
    """Makes the lab start another `capq` program, from outside the checkout."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.delenv("CAPQ_BUILD", raising=False)
    return lambda program: monkeypatch.setattr("testbed.process.CAPQ", program)


@pytest.fixture
def install(use, tmp_path):
    """Installs into a new environment, and makes the lab use it. Returns its Python."""

    async def install(*arguments):
        uv, programs = require("uv"), tmp_path / "venv" / "bin"
        await run(uv, "venv", "--python", sys.executable, programs.parent)
        await run(uv, "pip", "install", "--python", programs / "python", *arguments)
        use(programs / "capq")
        return programs / "python"

    return install


async def form_of(capq):
    return (await run(capq, "--version")).split()[-1].strip("()")


async def assert_demo_runs(lab):
    demo = lab.spawn(*DEMO, "--duration", 3)
    assert await demo.exit_code() == 0, demo.log
    assert "grpcurl" in demo.output


async def assert_serves(lab, python, form):
    assert await form_of(python.with_name("capq")) == form
    stack = await lab.stack(link="remote")
    for protocol in ("h1", "h2"):
        answer = await stack.client(protocol).post(chat())
        assert answer.json["choices"][0]["message"]["content"] == TEXT
    assert f"1 session, {form}\n" in await lab.run("status", "--broker", stack.broker.address)
    await assert_demo_runs(lab)


async def test_the_wheel_holds_every_module_in_one_typed_namespace(clone, wheel):
    with zipfile.ZipFile(wheel) as archive:
        shipped = set(archive.namelist())

    for root in (clone / name for name in SOURCE_ROOTS):
        assert {str(module.relative_to(root)) for module in root.rglob("*.py")} <= shipped
    packages = {name.split("/")[1] for name in shipped if name.startswith("capq/")}
    assert {f"capq/{package}/py.typed" for package in packages} <= shipped
    assert "capq/__init__.py" not in shipped


async def test_the_demo_runs_compiled_from_a_wheel(lab, install, wheel):
    require("cc")
    python = await install(wheel, *PINNED)

    await assert_serves(lab, python, "compiled")


async def test_the_demo_runs_plain_from_a_git_url_with_no_compiler(lab, install, clone, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    python = await install(f"git+{clone.as_uri()}", *PINNED)

    await assert_serves(lab, python, "plain")


async def test_a_form_that_does_not_exist_is_refused(clone, tmp_path, monkeypatch):
    monkeypatch.setenv("CAPQ_BUILD", "fast")
    done = await attempt(require("uv"), "build", "--wheel", "--python", sys.executable, "-o", tmp_path, clone)

    assert done.returncode != 0
    assert b"CAPQ_BUILD must be `plain` or `compiled`, not 'fast'" in done.stderr


async def test_the_demo_runs_from_a_bare_clone_until_ctrl_c(lab, use, bare_clone):
    use(capq := bare_clone / "capq")
    first_uses = await asyncio.gather(*(attempt(capq, "demo", "--help") for _ in range(2)))
    assert [each.returncode for each in first_uses] == [0, 0], first_uses
    assert sorted(each.stderr for each in first_uses) == [b"", b"Setting up .tools/product (once)...\n"]
    assert not (bare_clone / ".tools/product/bin/pytest").exists(), "a user needs no development tools"

    demo = lab.spawn(*DEMO)
    client = lab.client(await demo.announced("Frontend"))
    await eventually(lambda: client.status_of("/health"), equals=200)
    listening = [each for each in psutil.Process(demo.pid).net_connections() if each.status == "LISTEN"]
    assert listening, "./capq must become capq, so that its pid is capq's"

    demo.signal(signal.SIGINT)
    assert await demo.exit_code() == 0


async def test_a_bare_clone_ends_up_compiled_and_never_runs_stale_code(use, bare_clone):
    require("cc")
    capq, source = bare_clone / "capq", bare_clone / FORM
    while await form_of(capq) != "compiled":
        await asyncio.sleep(2)

    original = source.read_text()
    with (bare_clone / ".tools/builds.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # No build of the edit may outlive the test.
        source.write_text(f"{original}\nprint('edited')\n")
        assert (await run(capq, "--version")).split()[::4] == ["edited", "(plain)"]
        source.write_text(original)
        assert await form_of(capq) == "compiled"


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="the oldest grpcio has no wheel for this Python")
async def test_it_serves_with_the_oldest_versions_that_it_allows(lab, install, wheel):
    require("cc")
    project = ROOT / "pyproject.toml"
    oldest = ("--resolution", "lowest-direct", "--only-binary", ":all:", "--requirements", project)
    python = await install(wheel, *oldest)

    dependencies = map(Requirement, tomllib.loads(project.read_text())["project"]["dependencies"])
    floors = {each.name: Version(min(bound.version for bound in each.specifier)) for each in dependencies}
    for name in ("grpcio", "protobuf"):
        installed = await run(python, "-c", f"import importlib.metadata as m; print(m.version({name!r}))")
        assert Version(installed) == floors[name]

    await assert_serves(lab, python, "compiled")
