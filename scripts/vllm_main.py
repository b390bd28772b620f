"""The `vllm` command, for vLLM's own environment, changed in one way: its children are forked.

vLLM's CPU build always spawns them, and then each spends most of its start importing torch and vLLM again.
CAPQ_VLLM_START_METHOD=spawn turns the change off.
"""

import contextlib
import os
import socket
import sys
from pathlib import Path


def drop_http_socket():
    """Drops a child's copy of the API server's socket, which would keep the port open after a close."""
    port = int(sys.argv[sys.argv.index("--port") + 1])
    for name in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            inherited = socket.socket(fileno=int(name.name))
            is_http = inherited.family == socket.AF_INET and inherited.getsockname()[1] == port
            descriptor = inherited.detach()
            if is_http:
                # Replaced and not closed, since an object inherited from the parent still has the number.
                with Path(os.devnull).open("rb") as nothing:
                    os.dup2(nothing.fileno(), descriptor)


if __name__ == "__main__":
    from vllm import envs
    from vllm.entrypoints.cli.main import main

    if os.environ.get("CAPQ_VLLM_START_METHOD", "fork") == "fork":
        envs.VLLM_WORKER_MULTIPROC_METHOD = "fork"
        os.register_at_fork(after_in_child=drop_http_socket)
    main()
