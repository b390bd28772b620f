"""SGLang's server, made to run on any processor and where no other host can reach it. No file of it changes.

- It gets a network namespace of its own, since its `--nccl-port` listens on every interface whatever `--host`
  says. Its HTTP port alone is also bound outside, on loopback. With CAPQ_SGLANG_BESIDE=PID it joins the
  namespace of that server, as the two sides of a handover must.
- The libraries that it imports but does not use for a text model on a CPU are blanks, which saves gigabytes.
- Its children are forked, so that they need not import it all again.
"""

import builtins
import ctypes
import fcntl
import importlib.util
import multiprocessing
import os
import pkgutil
import runpy
import socket
import struct
import sys
import time
from pathlib import Path

UNUSED = (
    *("sgl_kernel", "triton", "torchvision", "IPython", "scipy", "soundfile", "pynvml", "gguf"),
    "sglang.srt.multimodal.exact_gpu_image_preprocess",  # It runs torchvision as it is imported.
)
# SGLang has its own way of doing without these.
OPTIONAL = ("sgl_kernel.scalar_type",)

CLONE_NEWUSER, CLONE_NEWNET = 0x10000000, 0x40000000
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
LIBC = ctypes.CDLL(None, use_errno=True)


def leave_network():
    """Moves this process into a new network namespace that has only loopback, or raises OSError."""
    user, group = os.geteuid(), os.getegid()
    if LIBC.unshare(CLONE_NEWNET | (CLONE_NEWUSER if user else 0)):
        raise OSError(ctypes.get_errno(), "SGLang runs only in a network namespace, and none could be made")
    if user:
        maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
        for name, text in maps.items():
            Path("/proc/self", name).write_text(text)
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


def join_network_of(pid):
    """Moves this process into the namespace of another server, once that one has left ours."""
    theirs = Path(f"/proc/{pid}/ns")
    while (theirs / "net").readlink() == Path("/proc/self/ns/net").readlink():
        time.sleep(0.05)
    for kind in ("user", "net") if os.geteuid() else ("net",):
        with (theirs / kind).open() as namespace:
            if LIBC.setns(namespace.fileno(), 0):
                raise OSError(ctypes.get_errno(), f"the {kind} namespace of process {pid} cannot be joined")


def hand_over_from_host_memory():
    """SGLang tells NIXL that its KV cache is on a GPU, wherever it is."""
    from nixl._api import nixl_agent

    construct = nixl_agent.__init__

    def construct_without_gpu(agent, *arguments, **named):
        construct(agent, *arguments, **named)
        agent.nixl_mems["VRAM"] = agent.nixl_mems["DRAM"]

    nixl_agent.__init__ = construct_without_gpu


def also_serve_on(outer):
    """Has uvicorn listen on that socket too. SGLang's warm-up calls the one in its own namespace."""
    import uvicorn

    run = uvicorn.Server.run
    uvicorn.Server.run = lambda server, sockets: run(server, [*sockets, outer])
    os.register_at_fork(after_in_child=outer.close)


class Blank(type):
    """A library that is left out, or any name in it. It serves as a base class, a type or a decorator."""

    def __getattr__(cls, name):
        if name.startswith("__") or name == "active":  # Triton has no active driver without a GPU.
            raise AttributeError(name)
        return Blank(f"{cls.__name__}.{name}", (), {})

    def __getitem__(cls, _):
        return cls

    def __call__(cls, *arguments, **named):
        if any(type(each).__name__ == "Tensor" for each in (*arguments, *named.values())):
            raise NotImplementedError(f"{cls.__name__} was left out, but has been given work")
        return cls


def give_blanks_to_sglang():
    """Other libraries still find these missing, and do without them."""
    real_import = builtins.__import__

    def import_or_blank(name, globals=None, locals=None, fromlist=(), level=0):
        is_unused = (name in UNUSED or name.partition(".")[0] in UNUSED) and name not in OPTIONAL
        if is_unused and not level and globals and globals["__name__"].startswith("sglang."):
            return Blank(name, (), {"__version__": "3.6.0"})
        return real_import(name, globals, locals, fromlist, level)

    builtins.__import__ = import_or_blank


def skip_other_models():
    """Else it imports the code of hundreds of models."""
    models = Path(importlib.util.find_spec("sglang").origin).with_name("srt") / "models"
    others = [each.name for each in pkgutil.iter_modules([models]) if each.name != "llama"]
    os.environ["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join(others)


if __name__ == "__main__":
    outer = socket.socket()
    outer.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    outer.bind(("127.0.0.1", int(sys.argv[sys.argv.index("--port") + 1])))
    if beside := os.environ.get("CAPQ_SGLANG_BESIDE"):
        join_network_of(beside)
    else:
        leave_network()
    if "--disaggregation-mode" in sys.argv:
        hand_over_from_host_memory()
    also_serve_on(outer)
    give_blanks_to_sglang()
    skip_other_models()
    multiprocessing.Process = multiprocessing.get_context("fork").Process
    runpy.run_module("sglang.launch_server", run_name="__main__")
