"""Reads Ray Serve's target groups from its controller, as capq pools."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from time import monotonic
from typing import Any

import ray
from ray.exceptions import RayError
from ray.serve._private.common import DeploymentID, RequestProtocol
from ray.serve._private.constants import SERVE_CONTROLLER_NAME, SERVE_NAMESPACE
from ray.serve.schema import Target, TargetGroup

from capq.net.addresses import http_url, join

Pools = dict[str, dict[str, Any]]  # by name, as in the configuration file

CALL_S = 10.0
CAPACITIES_S = 5.0  # Capacities can change while the replicas do not, so they are reread this often.
HEALTH_PATHS = {
    RequestProtocol.HTTP: "/-/healthz",
    RequestProtocol.GRPC: "/ray.serve.RayServeAPIService/Healthz",
}


class ControllerUnavailable(Exception):
    """Ray Serve's controller cannot be reached. The message says why."""


class Applications:
    """Polls Ray Serve's controller, which pushes target groups only when it also runs HAProxy."""

    def __init__(self) -> None:
        self._published: tuple[list[TargetGroup], list[TargetGroup]] | None = None
        self._pools: Pools = {}
        self._read_at = 0.0

    def pools(self) -> Pools:
        try:
            controller = ray.get_actor(SERVE_CONTROLLER_NAME, namespace=SERVE_NAMESPACE)
        except ValueError:
            raise ControllerUnavailable("Ray Serve is not running") from None
        try:
            # A restarted controller lists no replica until it has found them again. This call waits for that.
            ray.get(controller.get_routing_config_version.remote(), timeout=CALL_S)
            groups, proxies = ray.get(
                [
                    controller.get_target_groups.remote(from_proxy_manager=True),
                    controller._get_proxy_target_groups.remote(),
                ],
                timeout=CALL_S,
            )
            if (groups, proxies) != self._published or monotonic() - self._read_at > CAPACITIES_S:
                self._pools = as_pools(groups, proxies, _capacities(controller, groups))
                self._published, self._read_at = (groups, proxies), monotonic()
        except RayError as error:
            raise ControllerUnavailable(f"Ray Serve's controller failed: {type(error).__name__}") from None
        return self._pools


def as_pools(
    groups: Sequence[TargetGroup], proxies: Sequence[TargetGroup], capacities: Mapping[str, int]
) -> Pools:
    """Turns target groups into pools. Each falls back on Ray's proxy, where a request starts a replica."""
    proxy_urls = {group.protocol: sorted(map(_url, group.targets)) for group in proxies}
    pools: Pools = {}
    for group in groups:
        if not group.app_name:  # Such a group lists only Ray's proxies.
            continue
        fallbacks = proxy_urls.get(group.protocol, [])
        replicas = [{"url": _url(target), "name": target.name} for target in group.targets]
        settings = {
            "replicas": [replica for replica in replicas if replica["url"] not in fallbacks],
            "capacity": capacities.get(group.app_name),
            "fallback": fallbacks[0] if fallbacks else None,
            "when_down": "wait",
            "health": {"path": HEALTH_PATHS[group.protocol], "slow_start": 0},
        }
        if group.is_router_application:  # Only Ray's proxy can act on its answers, which are routes.
            settings["replicas"] = []
        if group.protocol is RequestProtocol.GRPC:
            pools[f"{group.app_name}/grpc"] = settings | {"protocol": "grpc", "application": group.app_name}
        else:
            router = min(map(_url, group.ingress_request_router_targets), default=None)
            pools[group.app_name] = settings | {
                "protocol": "http",
                "route_prefix": group.route_prefix,
                "outside_router": {"url": router} if router else None,
            }
    return pools


def _capacities(controller: Any, groups: Sequence[TargetGroup]) -> dict[str, int]:
    """Reads the `max_ongoing_requests` of each application's ingress deployment."""
    ingresses = {
        group.app_name: DeploymentID(group.ingress_deployment_name, group.app_name) for group in groups
    }
    configs = ray.get(
        [controller.get_deployment_config.remote(each) for each in ingresses.values()], timeout=CALL_S
    )
    return {
        name: config.max_ongoing_requests for name, config in zip(ingresses, configs, strict=True) if config
    }


def _url(target: Target) -> str:
    return http_url(join(target.ip, target.port))
