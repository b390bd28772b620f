"""Fixtures for the tests that run real capq processes. Mark async tests with `pytest.mark.anyio`."""

import asyncio
import itertools
import os
import resource
import tempfile
from pathlib import Path

import pytest
from hypothesis.internal.conjecture import providers

# Tests start processes while gRPC's threads run, and only ever exec after the fork.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
pytest.register_assert_rewrite("testbed")

from capq.config.form import is_compiled  # noqa: E402
from testbed.lab import Lab  # noqa: E402
from testbed.outside.programs import require  # noqa: E402

_PASSED = pytest.StashKey[bool]()


def pytest_configure():
    # Hypothesis draws constants from the modules that happen to be loaded, so a seed would not fix examples.
    no_constants = providers._local_constants
    providers._get_local_constants = lambda: no_constants
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 8192)), hard))


def pytest_collection_modifyitems(config, items):
    if is_compiled():
        config.hook.pytest_deselected(items=[each for each in items if each.get_closest_marker("plain")])
        items[:] = [each for each in items if not each.get_closest_marker("plain")]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if call.when == "call":
        item.stash[_PASSED] = report.passed
    return report


@pytest.fixture(scope="session", autouse=True)
def own_state_folder(tmp_path_factory):
    """Keeps the stores of the servers that tests start out of the user's home."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="module")
def folders():
    """It is deleted after the module, since a test's processes write in it until its lab has closed."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as path:
        yield (Path(path, str(number)) for number in itertools.count())


@pytest.fixture
def folder(folders):
    """A folder whose path is short enough for Unix sockets."""
    path = next(folders)
    path.mkdir(mode=0o700)
    return path


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
async def one_loop(anyio_backend):
    """Keeps one event loop for a module that runs gRPC servers in this process.

    A server's last events can come after it has stopped. If their loop is closed, they fail a later test.
    """
    yield
    await asyncio.sleep(0.5)


@pytest.fixture(scope="module")
async def browser(anyio_backend):
    from playwright.async_api import async_playwright  # Few modules need it, and it is slow to import.

    async with async_playwright() as playwright:
        yield await playwright.chromium.launch(executable_path=require("chromium"))


@pytest.fixture
async def lab(request, tmp_path):
    """A lab for one test, which ends with the audit."""
    lab = Lab(tmp_path)
    try:
        yield lab
        if request.node.stash.get(_PASSED, False):
            await lab.audit()
    finally:
        await lab.close()


@pytest.fixture(scope="module")
async def shared_lab(anyio_backend, tmp_path_factory):
    """A lab for a module's own `shared_stack` fixture. Tests reach that through `stack`."""
    lab = Lab(tmp_path_factory.mktemp("lab"))
    yield lab
    await lab.close()


@pytest.fixture(scope="module")
async def lab_for_link(link, anyio_backend, tmp_path_factory):
    """Like `shared_lab`, for a module that runs once for each `link`."""
    lab = Lab(tmp_path_factory.mktemp(link))
    yield lab
    await lab.close()


@pytest.fixture
async def stack(request, shared_stack):
    """The module's `shared_stack`, audited and tidied after each test."""
    try:
        yield shared_stack
        if request.node.stash.get(_PASSED, False):
            await shared_stack.lab.audit()
    finally:
        await shared_stack.lab.tidy()


@pytest.fixture(scope="module", params=["embedded", "remote"])
def link(request):
    """Runs a test under `capq serve`, and under `capq broker` with `capq frontend`."""
    return request.param


@pytest.fixture(params=["h1", "h2"])
def protocol(request):
    return request.param


@pytest.fixture
def client(stack, protocol):
    """A client of the shared stack. A test that takes it runs over HTTP/1.1 and over HTTP/2."""
    return stack.client(protocol)
