"""The virtual environments behind ./capq, ./check and scripts/, each made on first use.

This runs before anything is installed. So it uses the standard library alone, and keeps to syntax that an old
Python can parse, in order to tell its user what is wrong.
"""

import contextlib
import fcntl
import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TOOLS = ROOT / ".tools"
LOCK_FILE = ROOT / "requirements-dev.txt"
OLDEST_PYTHON = (3, 11)


def product():
    """Sets up capq and what it needs, at the versions that the tests ran with. Returns the `bin` folder."""
    return _environment(TOOLS / "product", ["--constraints", LOCK_FILE.name, "--editable", "."])


def development():
    """Sets up capq with its test and lint tools."""
    return _environment(ROOT / ".venv", ["--requirements", LOCK_FILE.name, "--editable", "."])


def stub_generator():
    """Sets up the oldest grpcio-tools that capq supports, since stubs refuse a grpcio older than that."""
    # This grpcio-tools has no wheels past Python 3.13. There, uv finds or fetches that one.
    python = sys.executable if sys.version_info < (3, 14) else "3.13"
    return _environment(TOOLS / "stubs", ["grpcio-tools==1.70.0", "mypy-protobuf==3.6.0"], python)


def uv():
    """The path of uv, which installs in a second or two what takes pip a minute."""
    home = TOOLS / "uv"
    with _exclusively("uv"):
        if not (home / "bin" / "uv").exists():
            with tempfile.TemporaryDirectory() as scratch:
                _run([*_pip(Path(scratch)), "install", "--upgrade", "--target", home, "uv>=0.9,<1"])
    return home / "bin" / "uv"


def install_like_pip(python, *arguments):
    """The command and environment with which uv installs from wherever pip would, wheel folders included."""
    folders = os.environ.get("PIP_FIND_LINKS") or _pip_setting("find-links")
    command = [uv(), "pip", "install", "--quiet", "--compile-bytecode", "--python", python, *arguments]
    return [*command, *(f"--find-links={folder}" for folder in folders.split())], _with_pip_index()


def _environment(home, requirements, python=sys.executable):
    _require_recent_python()
    stamp, wanted = home / "capq-stamp", _fingerprint(requirements)
    interpreter = home / "bin" / "python"
    with _exclusively(home.name):
        if not (interpreter.exists() and stamp.exists() and stamp.read_text() == wanted):
            print(f"Setting up {home.relative_to(ROOT)} (once)...", file=sys.stderr)
            if not interpreter.exists():
                _run([uv(), "venv", "--no-project", "--clear", "--relocatable", "--python", python, home])
            _run(
                [uv(), "pip", "install", "--compile-bytecode", "--python", interpreter, *requirements],
                env={**(_with_pip_index() or os.environ), "CAPQ_BUILD": "plain"},  # It needs no compiler.
            )
            stamp.write_text(wanted)
    return home / "bin"


def _fingerprint(requirements):
    """Hashes the dependencies, and the clone's path, which an editable install points to."""
    digest = hashlib.sha256(repr((ROOT, requirements)).encode())
    for file in (ROOT / "pyproject.toml", LOCK_FILE):
        digest.update(file.read_bytes())
    return digest.hexdigest()


def _require_recent_python():
    """Where `python3` is old, as on macOS, starts again under a newer one beside it."""
    if sys.version_info >= OLDEST_PYTHON:
        return
    for minor in range(OLDEST_PYTHON[1], 20):
        python = shutil.which(f"python3.{minor}")
        if python and _succeeds([python, "--version"]):
            os.execv(python, [python, *sys.argv])
    sys.exit(f"capq needs Python 3.11 or later, and {sys.executable} is {sys.version.split()[0]}.")


def _pip(scratch):
    if importlib.util.find_spec("pip"):
        return [sys.executable, "-m", "pip"]
    if _succeeds([sys.executable, "-m", "venv", scratch]):
        return [scratch / "bin" / "python", "-m", "pip"]
    sys.exit(f"{sys.executable} has neither pip nor venv. On Debian and Ubuntu: apt install python3-venv")


def _with_pip_index():
    """Gives uv's environment with pip's index, since a company's mirror may be the only one in reach."""
    index = os.environ.get("PIP_INDEX_URL") or _pip_setting("index-url")
    return {"UV_INDEX_URL": index.split()[-1], **os.environ} if index else None


def _pip_setting(name):
    """Reads a setting from pip's configuration files. It is empty if it is not set."""
    command = [sys.executable, "-m", "pip", "config", "get", f"global.{name}"]
    return subprocess.run(command, capture_output=True, encoding="utf-8").stdout.strip()


@contextlib.contextmanager
def _exclusively(name):
    """Holds a lock, since a broker and a frontend may be started from a fresh clone at the same moment."""
    TOOLS.mkdir(exist_ok=True)
    with (TOOLS / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _run(command, env=None):
    """Runs a command, and shows its output only if it fails."""
    result = _capture(command, env)
    if result.returncode != 0:
        sys.exit(f"{result.stdout}\nSetup failed at: {' '.join(map(str, command))}")


def _succeeds(command):
    return _capture(command).returncode == 0


def _capture(command, env=None):
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    try:
        return subprocess.run(command, cwd=ROOT, env=env, encoding="utf-8", errors="replace", **streams)
    except KeyboardInterrupt:
        sys.exit(130)
