"""Tells whether a connection failed because this process is short of descriptors or of memory."""

from __future__ import annotations

import errno
import os
from contextlib import ExitStack

SPARE = 4  # A name lookup and a TLS connection need about this many at once.

_CAUSES = [os.strerror(each) for each in (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)]


def is_local_shortage(failure: str) -> bool:
    """Says whether a failure that has just happened was this process's own, from the failure's text.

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
