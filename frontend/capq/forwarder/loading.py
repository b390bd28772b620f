"""Builds `Settings` from llm-engine's file, its endpoint config and variable, and flags."""

from __future__ import annotations

import base64
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from capq.config.document import ConfigError, Document, Key
from capq.config.problems import explain
from capq.config.sources import Override, without_nulls
from capq.forwarder.settings import HookSettings, Settings
from capq.frontend.telemetry.access_log import why_unwritable
from capq.net.addresses import replica_key

SERIALIZE_VARIABLE = "SERIALIZE_RESULTS_AS_STRING"


class _ForwarderFile(Document):
    """llm-engine's file, whose settings are at the top or under its only key, whatever that is called."""

    def __init__(self, path: Path, environment: Mapping[str, str]) -> None:
        super().__init__(environment)
        self._root: Key = ()
        self.read(path)
        names = [name for name, value in self.tree.items() if isinstance(value, dict)]
        if len(self.tree) == len(names) == 1 and names[0] not in (*Settings.model_fields, "async"):
            self._root = (names[0],)
        elif "forwarder" in names:
            stray = next(name for name in self.tree if name != "forwarder")
            raise ConfigError(f"{self.origin((stray,))}: {stray}: this belongs under `forwarder:`; indent it")

    @property
    def settings(self) -> dict[str, Any]:
        tree: dict[str, Any] = without_nulls(self.tree[str(self._root[0])] if self._root else self.tree)
        return tree

    def origin(self, key: Key) -> str:
        return super().origin(self._full(key))

    def apply(self, override: Override) -> None:
        self.set(self._full(override.key), override.value, override.origin)

    def _full(self, key: Key) -> Key:
        has_prefix = key[1:] and key[0] in ("forwarder", *self._root)
        return self._root + (key[1:] if has_prefix else key)


def load(path: Path, flags: Sequence[Override], environment: Mapping[str, str] = os.environ) -> Settings:
    """Merges and validates the settings. Raises ConfigError."""
    file = _ForwarderFile(path, environment)
    own_hooks = file.settings.get("hooks", {})
    for override in _endpoint_config(environment):
        if isinstance(own_hooks, dict) and override.key[-1] not in own_hooks:
            file.apply(override)
    for override in flags:
        file.apply(override)
    if value := environment.get(SERIALIZE_VARIABLE, "").strip():  # In llm-engine it beats even --set.
        for section in {"sync", "stream"} & file.settings.keys():
            file.apply(Override((section, "serialize_results_as_string"), value, SERIALIZE_VARIABLE))
    try:
        settings = Settings.model_validate(file.settings)
    except ValidationError as error:
        raise ConfigError(explain(error, file, Settings)) from None
    if not settings.services:
        raise ConfigError(f"{path}:1: expected `forwarder:`, with `sync:` or `stream:` indented under it")
    _check_routes(settings, file)
    _check_log_file(settings.hooks, file)
    return settings


def _endpoint_config(environment: Mapping[str, str]) -> Iterator[Override]:
    """Reads the hooks' settings, which llm-engine mounts in the pod as JSON in base64."""
    location = environment.get("ENDPOINT_CONFIG_LOCATION")
    path = Path(location or f"{environment.get('BASE_PATH')}/endpoint_config")
    if not location and not ("BASE_PATH" in environment and path.is_file()):
        return
    try:
        fields = json.loads(base64.b64decode(path.read_bytes())).items()
    except OSError as error:
        raise ConfigError(f"cannot read the endpoint config {path}: {error.strerror}") from None
    except (ValueError, AttributeError):
        raise ConfigError(f"{path}: expected llm-engine's endpoint config, a JSON object in base64") from None
    for name, value in fields:
        if name in HookSettings.model_fields:
            yield Override(("hooks", name), value, str(path))


def _check_routes(settings: Settings, file: _ForwarderFile) -> None:
    """Refuses a path that two different services share, since only the path chooses between them."""
    sync, stream = settings.sync, settings.stream
    if not sync or not stream or replica_key(sync.url) == replica_key(stream.url):
        return
    if shared := set(sync.all_routes) & set(stream.all_routes):
        raise ConfigError(
            f"{file.origin(('stream', 'user_port'))}: stream.user_port: {min(shared)} would go both to "
            f"{sync.url} and to {stream.url}; give `sync` and `stream` the same host and port"
        )


def _check_log_file(hooks: HookSettings, file: _ForwarderFile) -> None:
    sink = hooks.log_sink
    if hooks.logs and sink and "://" not in sink and (cause := why_unwritable(sink)):
        raise ConfigError(
            f"{file.origin(('hooks', 'log_sink'))}: hooks.log_sink: cannot write to {sink}: {cause}"
        )
