"""Tells this process's own want of descriptors from a fault of whoever it tried to reach."""

from __future__ import annotations

import errno
import os
from contextlib import ExitStack

SPARE = 4  # A name lookup and a TLS connection need about this many at once.

_CAUSES = [os.strerror(each) for each in (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)]


def is_own_want(failure: str) -> bool:
    """Judges a failure that has just happened, by its text.

    Resolvers and gRPC hide the cause, so it also looks whether descriptors can be had now.
    """
    if any(cause in failure for cause in _CAUSES):
        return True
    try:
        with ExitStack() as stack:
            for _ in range(SPARE):
                stack.callback(os.close, os.open(os.devnull, os.O_RDONLY))
    except OSError:
        return True
    return False
