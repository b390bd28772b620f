"""Compiled copies of this clone, for its commands. Each is named after a hash of all its source.

Like environments.py, this uses the standard library alone.
"""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from scripts import environments

BUILDS = environments.TOOLS / "builds"
ROOTS = ("protos", "common", "broker", "frontend", "app")
FILES = ("pyproject.toml", "scripts/build_hook.py")
PROSE = ("README.md", "LICENSE")  # A wheel needs these, but they change no code.


def use(python, *, waits):
    """Has this process and its children run the build of today's source.

    If there is none, it builds one. Unless it `waits`, that happens in the background, and the source runs.
    """
    build = BUILDS / _fingerprint(environments.ROOT, python)
    if not build.exists():
        (_build if waits else _build_in_background)(python)
    with suppress(FileNotFoundError):
        held = os.open(build, os.O_RDONLY)
        fcntl.flock(held, fcntl.LOCK_SH)  # It is not deleted for as long as this process lives.
        os.set_inheritable(held, True)
        if build.exists():
            sys.path.insert(0, str(build))
            os.environ["PYTHONPATH"] = os.pathsep.join(
                filter(None, [str(build), os.environ.get("PYTHONPATH")])
            )


def _fingerprint(root, python):
    about = os.path.realpath(python), shutil.which("cc"), os.environ.get("CC")
    digest = hashlib.sha256(repr(about).encode())
    for name in _sources(root):
        with suppress(FileNotFoundError):  # An editor's link, or a file that has just been deleted.
            digest.update(b"%b\0%b\0" % (os.fsencode(name), (root / name).read_bytes()))
    return digest.hexdigest()[:20]


def _sources(root):
    names = list(FILES)
    for top in ROOTS:
        for folder, folders, files in os.walk(root / top):
            folders[:] = set(folders) - {"__pycache__"}
            names += [f"{folder[len(str(root)) + 1 :]}/{file}" for file in files if not file.startswith(".")]
    return sorted(names)


def _build(python, lock_flags=0):
    """Installs a snapshot of the source, which may be edited meanwhile. One build runs at a time."""
    BUILDS.mkdir(parents=True, exist_ok=True)
    with BUILDS.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | lock_flags)
        with tempfile.TemporaryDirectory(dir=BUILDS) as scratch:
            source, installed = Path(scratch, "source"), Path(scratch, "installed")
            for name in [*_sources(environments.ROOT), *PROSE]:
                (source / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(environments.ROOT / name, source / name)
            build = BUILDS / _fingerprint(source, python)
            if not build.exists():
                print("Compiling capq...", file=sys.stderr)
                command, env = environments.install_like_pip(
                    python, "--no-deps", "--target", installed, source
                )
                subprocess.run(command, env=env, check=True)
                installed.rename(build)
        _delete_all_but(build)


def _build_in_background(python):
    """The builder is no child of capq, holds none of its files, and gets only the CPU that is left over."""
    if child := os.fork():
        os.waitpid(child, 0)
        return
    try:
        os.setsid()
        if not os.fork():
            for descriptor in range(3):
                os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
            os.closerange(3, 1 << 16)
            os.nice(19)
            _build(python, fcntl.LOCK_NB)
    finally:
        os._exit(0)


def _delete_all_but(kept):
    for build in set(BUILDS.iterdir()) - {kept}:
        held = os.open(build, os.O_RDONLY)
        with suppress(BlockingIOError):  # A process still runs it.
            fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(build.rename(build.with_suffix(".old")))
        os.close(held)
