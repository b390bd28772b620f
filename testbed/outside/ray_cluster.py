"""A Ray cluster of one node that neither listens nor calls beyond loopback."""

import contextlib
import os
import secrets
import tempfile
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).parents[2]

# Ray reads these when it is imported, here and in every process that it starts.
ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # On any system, this makes the node's address 127.0.0.1. Ray would find one by a route to a public host.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_ENABLE_AUTO_CONNECT": "0",  # A stray call would start a cluster without these precautions.
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(),  # Ray would make one, and leave it in the home folder.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_memory_monitor_refresh_ms": "0",  # a busy machine is no reason to kill a replica
    "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "0.5",
    "RAY_SERVE_LOG_TO_STDERR": "0",
}


def bind_grpc_to_loopback():
    """Runs in each worker. Serve binds its gRPC servers to every address, and has no setting for that."""
    from grpc.aio._server import Server

    bind = Server.add_insecure_port
    Server.add_insecure_port = lambda self, address: bind(self, address.replace("[::]", "127.0.0.1"))


@contextlib.contextmanager
def local_cluster(**environment):
    """Yields the cluster's address. Its end stops the processes that it started, and no others."""
    os.environ.update(ENVIRONMENT | environment)
    import ray

    # The path is short, since Unix sockets go there.
    with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp", ignore_cleanup_errors=True) as folder:
        # Even with the dashboard and usage statistics off, this server asks the clouds' metadata addresses.
        with mock.patch("ray._private.node.Node.start_api_server"):
            context = ray.init(
                address="local",
                num_cpus=1,  # Ray starts a worker for each in advance, and no replica here asks for one
                num_gpus=0,
                resources={"TPU": 0},  # Without this, Ray may ask Google's metadata address.
                object_store_memory=100 << 20,
                include_dashboard=False,
                log_to_driver=False,
                runtime_env={
                    "env_vars": {"PYTHONPATH": str(ROOT)},
                    "worker_process_setup_hook": "testbed.outside.ray_cluster.bind_grpc_to_loopback",
                },
                _node_ip_address="127.0.0.1",
                _temp_dir=folder,
            )
        try:
            yield context.address_info["gcs_address"]
        finally:
            ray.shutdown()
