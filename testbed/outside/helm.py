"""The chart in deploy/, through the real Helm."""

import json
import os
import subprocess
import tempfile

import yaml

from testbed.outside.deployment import DEPLOY
from testbed.outside.programs import require

CHART = DEPLOY / "helm/capq"


class HelmError(Exception):
    """Helm failed, and this is what it said."""


def helm(*arguments, values, kubeconfig=os.devnull):
    """Runs `helm ARGUMENTS CHART` with none of the user's own settings, and returns its output."""
    with tempfile.TemporaryDirectory() as home:
        done = subprocess.run(
            [require("helm"), *arguments, CHART, "--values=-"],
            input=json.dumps(values),
            env={"HOME": home, "KUBECONFIG": str(kubeconfig)},
            capture_output=True,
            text=True,
        )
    if done.returncode:
        raise HelmError(done.stdout + done.stderr)
    return done.stdout


def rendered(values, release="capq"):
    """The chart's objects, by kind and name."""
    documents = yaml.safe_load_all(helm("template", "--namespace=models", release, values=values))
    return {(each["kind"], each["metadata"]["name"]): each for each in documents if each}
