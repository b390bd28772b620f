"""Replicas from a file.

It is polled by its path, since file events miss network file systems and a ConfigMap's swapped links.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import anyio
from pydantic import ValidationError

from capq.broker.discovery.source import Answers, DiscoveryError, Found, by_key
from capq.config.document import ConfigError, Document, file_bytes
from capq.config.json_nodes import JSON_OPENING
from capq.config.pools import PoolConfig, ReplicaConfig
from capq.config.problems import explain
from capq.config.sources import without_nulls
from capq.net.addresses import http_url, replica_url

STILL_S = 0.2  # A file that changes within this time is still being written.

_COMMENT = re.compile(r"(^|\s)#.*")

_in_thread = partial(anyio.to_thread.run_sync, abandon_on_cancel=True)


async def follow_file(path: Path, protocol: str, interval_s: float) -> Answers:
    last = None
    try:
        while True:
            data = await _in_thread(file_bytes, path)
            if data != last:
                await anyio.sleep(STILL_S)
                if data != await _in_thread(file_bytes, path):
                    continue
                last = data
                yield await _in_thread(parse_replicas, data, str(path), protocol)
            await anyio.sleep(interval_s)
    except ConfigError as error:
        raise DiscoveryError(str(error)) from None


def parse_replicas(data: bytes, name: str, protocol: str) -> Found:
    """Reads plain URLs if the file starts with one, and else JSON or YAML.

    One bad entry raises ConfigError for the whole file, which may have been cut short there.
    """
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise ConfigError(f"{name}:{line}: this is not plain text; save the file as UTF-8") from None
    if JSON_OPENING.match(text):
        return by_key(_entries(text, name, protocol))
    try:
        next(_lines(text, name, protocol), None)
    except ConfigError:
        return by_key(_entries(text, name, protocol))
    return by_key(_lines(text, name, protocol))


def _lines(text: str, name: str, protocol: str) -> Iterator[ReplicaConfig]:
    for number, line in enumerate(text.splitlines(), start=1):
        for word in _COMMENT.sub("", line).replace(",", " ").split():
            try:
                if ":" not in word.rstrip(":"):  # Without a port or scheme, any word would be a host.
                    raise ValueError("expected only URLs such as http://gpu-1:8000; a comment starts with #")
                yield ReplicaConfig(url=(replica_url if protocol == "none" else http_url)(word.strip("\"'")))
            except ValueError as error:
                raise ConfigError(f"{name}:{number}: {error}") from None


def _entries(text: str, name: str, protocol: str) -> tuple[ReplicaConfig, ...]:
    document = Document(os.environ)
    entries = document.parse(text.encode(), (), f"{name}:{{line}}")
    if isinstance(entries, dict) and list(entries) == ["replicas"]:
        entries = entries["replicas"]
    elif isinstance(entries, list):
        document.nest("replicas")
    elif entries is not None:
        expected = "only URLs, or a list of replicas, alone or under the one key `replicas`"
        raise ConfigError(f"{name}:1: expected {expected}")
    try:
        return PoolConfig.model_validate(without_nulls({"protocol": protocol, "replicas": entries})).replicas
    except ValidationError as error:
        raise ConfigError(explain(error, document, PoolConfig)) from None
