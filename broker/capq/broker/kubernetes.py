"""Connects to the Kubernetes API, for discovery and for elections."""

from __future__ import annotations

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import anyio

if TYPE_CHECKING:
    from kubernetes_asyncio.client import ApiClient

_POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


class KubernetesError(Exception):
    """The Kubernetes client cannot be set up. The message holds no credential."""


def require_extra() -> None:
    """Raises KubernetesError if the client library is missing. It avoids the library's slow import."""
    if find_spec("kubernetes_asyncio") is None:
        raise KubernetesError("Kubernetes needs an extra. In capq's clone: pip install '.[kubernetes]'")


def own_namespace() -> str:
    try:
        return _POD_NAMESPACE.read_text().strip()
    except OSError:
        return "default"


@asynccontextmanager
async def api_client() -> AsyncIterator[ApiClient]:
    """Opens a client from KUBECONFIG, or else the pod's service account, or else ~/.kube/config.

    Raises KubernetesError. Enter it anew after a failure: that renews a kubeconfig's expired credentials.
    """
    require_extra()
    await anyio.to_thread.run_sync(import_module, "kubernetes_asyncio")  # This takes over a second.
    client = await _configured_client()
    try:
        yield client
    finally:
        with anyio.CancelScope(shield=True):
            await client.close()


async def _configured_client() -> ApiClient:
    from kubernetes_asyncio import client, config

    settings = client.Configuration()
    # Older EKS authorities lack the key identifiers that Python 3.13 asks for. The chain is still verified.
    settings.disable_strict_ssl_verification = True
    is_in_pod = os.environ.get("KUBERNETES_SERVICE_HOST") and not os.environ.get("KUBECONFIG")
    file = os.environ.get("KUBECONFIG") or "~/.kube/config"
    try:
        if is_in_pod:
            config.load_incluster_config(settings)
        else:
            await config.load_kube_config(file, client_configuration=settings, persist_config=False)
        return client.ApiClient(settings)
    except Exception as error:  # A malformed kubeconfig may raise anything, and YAML's errors quote secrets.
        cause = str(error) if isinstance(error, config.ConfigException | OSError) else "it is malformed"
        source = "the pod's service account" if is_in_pod else f"the kubeconfig {file}"
        raise KubernetesError(f"cannot use {source}: {cause}") from None
