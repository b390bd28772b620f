"""Tells the headers that carry a secret from those that do not."""

from __future__ import annotations

import re
from collections.abc import Iterable

_CREDENTIAL = re.compile("auth|key|token|secret|cookie|password")


def has_credential(header_names: Iterable[str]) -> bool:
    return any(map(_CREDENTIAL.search, header_names))
