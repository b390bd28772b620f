"""Says whether this capq is compiled. Nothing but reports may depend on that."""

from __future__ import annotations


def is_compiled() -> bool:
    return not __file__.endswith(".py")  # This module is among those that are compiled.
