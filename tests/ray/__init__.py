"""capq with Ray Serve. Run this folder in one process, since the tests of test_cluster.py share a cluster."""

import importlib.util
import os
import warnings

import pytest

from testbed.outside.ray_cluster import ENVIRONMENT


def require_ray():
    """Call it before importing Ray. In CI a missing Ray fails, so that a broken install is seen."""
    if importlib.util.find_spec("ray") is None:
        reason = "needs ray[serve]; the extra capq[ray] installs it"
        if os.environ.get("CI") == "true":
            pytest.fail(reason, pytrace=False)
        pytest.skip(reason, allow_module_level=True)
    os.environ.update(ENVIRONMENT)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # Ray's use of pydantic
        importlib.import_module("ray.serve")
