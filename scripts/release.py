"""The last release, which a fleet may still run beside this version. It comes from the git history."""

import subprocess
from pathlib import Path

COMMIT = "d57b811356e65c23f49ef5a057df655eb08ec711"  # 0.2.0
SOURCE_ROOTS = ("protos", "broker", "frontend")
MISSING = f"needs the git history, with the release {COMMIT[:7]}"

_ROOT = Path(__file__).resolve().parent.parent


def unpack(folder, paths=("buf.yaml", *SOURCE_ROOTS)):
    """Writes the release's source into a folder. Returns False if there is no git, or no such commit."""
    command = ["git", "--git-dir", _ROOT / ".git", "archive", COMMIT, *paths]
    try:
        archive = subprocess.check_output(command, stderr=subprocess.DEVNULL)
    except (OSError, subprocess.CalledProcessError):
        return False
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return True
