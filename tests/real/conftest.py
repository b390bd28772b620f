"""Real engines that the tests of a session share. Each starts on first use, and serves the model "smol".

Leave them idle and awake. A test may signal or kill a vLLM or an SGLang, or restart it with other flags: the
next test that takes it then gets it started anew. A fixture of wider scope calls `real_engines.vllms(count)`.
"""

import contextlib
import functools

import pytest

from testbed.outside.llama import LlamaServer
from testbed.outside.ollama import OllamaServer
from testbed.outside.sglang import SglangServer
from testbed.outside.vllm import VllmServer
from testbed.sockets import ReservedPort

SLOTS = 2
OLLAMA_MODELS = ("smol", "other:135m")


class Engines:
    def __init__(self, logs, cleanup):
        self._logs = logs
        self._cleanup = cleanup
        self.started = {}

    def get(self, name, make):
        """Returns the named server. The first time, `make` starts it from a port and a log."""
        if name not in self.started:
            port = self._cleanup.enter_context(contextlib.closing(ReservedPort()))
            self.started[name] = self._cleanup.enter_context(make(port, self._logs / f"{name}.log"))
        return self.started[name]

    def vllm(self, core, flags, env):
        """Starts the server of that core anew with these settings. It does not wait."""
        server = self.get(f"vllm-{core}", functools.partial(VllmServer, core=core, slots=SLOTS))
        server.start(flags, env)
        return server

    def vllms(self, count, flags=()):
        """Returns loaded servers, each on a core of its own. With `flags`, each is started anew."""
        makers = {f"vllm-{core}": functools.partial(VllmServer, core=core) for core in range(count)}
        return self._as_new(makers, flags)

    def sglang(self, number):
        """Returns that server as it is, for a test that will start it anew."""
        return self.get(f"sglang-{number}", functools.partial(SglangServer, slots=SLOTS))

    def sglangs(self, count):
        """Returns loaded servers."""
        return self._as_new({f"sglang-{number}": SglangServer for number in range(count)}, ())

    def _as_new(self, makers, flags):
        servers = [self.get(name, functools.partial(make, slots=SLOTS)) for name, make in makers.items()]
        for server in servers:
            if flags or not server.is_as_new:
                server.start(flags)
        return [loaded(server) for server in servers]


_ENGINES = pytest.StashKey[Engines]()


def loaded(server):
    server.wait_until_loaded()
    return server


@pytest.fixture(scope="session")
def real_engines(pytestconfig, tmp_path_factory):
    with contextlib.ExitStack() as cleanup:
        engines = pytestconfig.stash[_ENGINES] = Engines(tmp_path_factory.mktemp("engines"), cleanup)
        yield engines


@pytest.fixture
def vllm(real_engines):
    """The first of `vllm_pair`."""
    return real_engines.vllms(1)[0]


@pytest.fixture
def vllm_pair(real_engines):
    """One on each of two cores."""
    return real_engines.vllms(2)


@pytest.fixture
def sglang(real_engines):
    """The first of `sglang_pair`."""
    return real_engines.sglangs(1)[0]


@pytest.fixture
def sglang_pair(real_engines):
    return real_engines.sglangs(2)


@pytest.fixture(scope="session")
def ollama(real_engines):
    return loaded(real_engines.get("ollama", lambda port, log: OllamaServer(port, log, models=OLLAMA_MODELS)))


@pytest.fixture(scope="session")
def llama_cpp(real_engines):
    return loaded(real_engines.get("llama.cpp", lambda port, log: LlamaServer(port, SLOTS, log)))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """With a failure, shows the end of the log of each shared engine that wrote to it meanwhile."""
    report = yield
    engines = item.config.stash.get(_ENGINES, None)
    for server in engines.started.values() if engines and report.failed else ():
        if server.log.stat().st_mtime >= call.start:
            report.sections.append((str(server.log), server.log.read_text(errors="replace")[-3000:]))
    return report
