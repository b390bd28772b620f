"""`UPSTREAMS=URL,URL capq serve` stands in for the small affinity proxy that reads these variables."""

from __future__ import annotations

import os
from dataclasses import replace

from capq.config.pools import DEFAULT_POOL
from capq.config.sources import Override, Sources

UPSTREAMS = "UPSTREAMS"
EVERY_ADDRESS = "0.0.0.0"

_VARIABLES = {
    UPSTREAMS: ("pools", DEFAULT_POOL, "replicas"),
    "PORT": ("frontend", "port"),
    "HEALTH_TTL": ("defaults", "health", "interval"),
}
_BEHAVIOUR = {
    ("frontend", "host"): EVERY_ADDRESS,
    ("defaults", "timeouts", "gap"): "1h",
    ("defaults", "trust_clients"): "true",
    ("defaults", "retries"): "100",  # The proxy tries every replica.
}


def with_presets(sources: Sources) -> Sources:
    """Adds the proxy's settings if UPSTREAMS is set. Any of capq's own settings overrides them."""
    if not os.environ.get(UPSTREAMS, "").strip():
        return sources
    presets = [
        Override(key, os.environ[name], name) for name, key in _VARIABLES.items() if os.environ.get(name)
    ]
    return replace(sources, presets=presets + [Override(*each, UPSTREAMS) for each in _BEHAVIOUR.items()])
