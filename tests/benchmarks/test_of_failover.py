"""The benchmark of elected brokers, each on a host of its own."""

import os
import subprocess

import pytest

from testbed.outside.programs import require
from testbed.small_runs import assert_prints


def test_it_prints_its_figures(monkeypatch):
    if os.geteuid() or subprocess.call([require("unshare"), "--net", "--mount", "true"]):
        pytest.skip("needs a root who may make network namespaces")
    require("ip")
    require("etcd")
    # Else each capq would be forked from one process, and be in that one's namespace.
    monkeypatch.delenv("PYTEST_CURRENT_TEST")
    assert_prints("resilience.failover", "", r"between two brokers' grants at least -?\d")
