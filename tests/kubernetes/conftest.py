"""Tests against a real kube-apiserver. It takes seconds to start, so they all share one."""

import pytest

from testbed.outside.kubernetes import running_cluster


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    with running_cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture
def namespace(cluster):
    return cluster.namespace()
