"""Reads the configuration again on SIGHUP, and applies it only if it is whole and safe."""

from __future__ import annotations

import asyncio
import logging
import re
import time
from collections.abc import Callable
from pathlib import Path

from anyio import to_thread

from capq.broker.pacer import give_way
from capq.config.differences import Difference, differences
from capq.config.document import ConfigError, file_bytes
from capq.config.pools import PoolConfig
from capq.config.schema import Config
from capq.process.preflight import exposed_secrets, store_obstacles
from capq.process.servers import Servers

SETTLE_S = 0.1
MAX_READS = 20
MAX_LOGGED = 100  # Of each kind of difference.

log = logging.getLogger(__name__)
_LIVE_FRONTEND_KEYS = {"limits", "timeouts", "drain_delay", "drain_timeout", "tenant_header", "gateways"}
_AWAITS_VALUE = re.compile(rb"\s*(-|[^#]*:)")


class Reloader:
    def __init__(self, load: Callable[[], Config], file: Path | None) -> None:
        """Loads the first configuration, or raises ConfigError. `load` reads `file`, if there is one."""
        self.asked = asyncio.Event()
        self._load, self._file = load, file
        self._text = self._read()  # of the configuration in force
        self.started_with = load()

    async def run(self, servers: Servers) -> None:
        while True:
            await self.asked.wait()
            self.asked.clear()
            try:
                config, text = await to_thread.run_sync(self._load_whole, abandon_on_cancel=True)
                changes = await to_thread.run_sync(list, differences(servers.config, config))
                await give_way()
                if servers.broker:
                    self._check(servers.config, config, has_frontend=bool(servers.frontend))
                    await give_way()
                for part in reversed(servers.parts):  # Only the broker's reload can fail, so it goes first.
                    part.reload(config)
            except ConfigError as error:
                log.error("Reload failed, so nothing changed: %s", error)
            else:
                servers.config, self._text = config, text
                if servers.broker and servers.broker.runtime:
                    await servers.broker.runtime.until_applied()
                self._log_reload(config, changes)

    def _read(self) -> bytes:
        """Reads the file. A pipe counts as empty, since it can be read only once."""
        return file_bytes(self._file) if self._file and _is_file(self._file) else b""

    def _load_whole(self) -> tuple[Config, bytes]:
        """Loads the file once it has stopped changing. It blocks."""
        for _ in range(MAX_READS):
            text = self._read()
            time.sleep(SETTLE_S)
            if self._read() != text:
                continue
            config = self._load()
            if self._read() == text:
                _check_ending(self._text, text)
                return config, text
        raise ConfigError("the file is still being written")

    def _check(self, old: Config, new: Config, *, has_frontend: bool) -> None:
        if old.pools and not new.pools:
            raise ConfigError("the file has no pools; is it only half written?")
        if (old.tenants or old.issuers) and not (new.tenants or new.issuers):
            raise ConfigError("the file has no tenants, which would let anyone in; restart if you mean that")
        for name, pool in new.pools.items():
            if name in old.pools and _names_servers(old.pools[name]) and not _names_servers(pool):
                cause = f"pool {name!r} names no replicas; is the file only half written?"
                raise ConfigError(f"{cause} To empty the pool, write `replicas: []`")
        fixed = {"broker": self.started_with.broker, "frontend": self.started_with.frontend}
        for exposure in exposed_secrets(new.model_copy(update=fixed), has_frontend=has_frontend):
            raise ConfigError(exposure)
        for obstacle in store_obstacles(new.model_copy(update=fixed)):
            raise ConfigError(obstacle)

    def _log_reload(self, config: Config, changes: list[Difference]) -> None:
        for kind, level in ("removed", logging.WARNING), ("changed", logging.INFO), ("added", logging.INFO):
            if texts := [each.text for each in changes if each.kind == kind]:
                more = f"; and {len(texts) - MAX_LOGGED} more" if len(texts) > MAX_LOGGED else ""
                log.log(level, "The reload %s %s%s", kind, "; ".join(texts[:MAX_LOGGED]), more)
        log.info("Reloaded the configuration%s", "" if changes else ", and nothing in it had changed")
        first = self.started_with
        fixed = [f"broker.{key}" for key, value in config.broker if value != getattr(first.broker, key)]
        changed = {key for key, value in config.frontend if value != getattr(first.frontend, key)}
        if config.frontend.batches.store == first.frontend.batches.store:
            changed.discard("batches")
        if fixed := fixed + [f"frontend.{key}" for key in sorted(changed - _LIVE_FRONTEND_KEYS)]:
            log.warning("These take effect only after a restart: %s", ", ".join(fixed))


def _is_file(path: Path) -> bool:
    try:
        return path.expanduser().is_file()
    except OSError:
        return False  # Loading it says why.


def _names_servers(pool: PoolConfig) -> bool:
    return bool("replicas" in pool.model_fields_set or pool.discovery)


def _check_ending(old: bytes, new: bytes) -> None:
    """Refuses a file whose end suggests that it was cut short. Such a file is often valid YAML."""
    last_line = _last_line(new)
    if last_line != _last_line(old) and _AWAITS_VALUE.fullmatch(last_line):
        raise ConfigError("the file ends where a value should follow; if it is whole, write {} or [] there")
    if old.startswith(new) and not new.endswith(b"\n") and old[len(new) :].partition(b"\n")[0].strip():
        raise ConfigError("the file ends in the middle of a line; if it is whole, end it with a line break")


def _last_line(text: bytes) -> bytes:
    return text.rstrip().rpartition(b"\n")[2]
