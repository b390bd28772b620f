"""Locks on folders, which end with their process however that ends."""

from __future__ import annotations

import fcntl
import os
from contextlib import ExitStack
from pathlib import Path


def try_lock(folder: Path, stack: ExitStack) -> bool:
    """Locks a folder until the stack is closed, unless another holds it. Raises OSError."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return False
    stack.callback(os.close, descriptor)
    return True
