"""What each model server looks like: a module for each, with one `ENGINE`. Nothing here does I/O.

The broker's probes and the frontends both read it. To add an engine, write its module and list it below.
"""

from __future__ import annotations

from importlib import import_module

from capq.engines import provider
from capq.engines.engine import Engine

# A server that has not said what it is gets each engine's questions, in this order.
_MODULES = (
    "llama_cpp",
    "sglang",
    "tei",
    "tgi",
    "ollama",
    "vllm",
)

ENGINES: tuple[Engine, ...] = tuple(import_module(f"{__name__}.{name}").ENGINE for name in _MODULES)
PLAIN_SERVICE = Engine()
PROVIDER = provider.ENGINE

_BY_NAME = {engine.name: engine for engine in (*ENGINES, PROVIDER)}


def engine_named(name: str) -> Engine:
    """Finds an engine. A name that this version does not know stands for a plain HTTP service."""
    return _BY_NAME.get(name, PLAIN_SERVICE)
