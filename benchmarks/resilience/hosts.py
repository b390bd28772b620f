"""Network namespaces on one bridge, which stand in for hosts. It needs root, and touches no other network."""

import contextlib
import ctypes
import os
import secrets
import subprocess
from pathlib import Path

from testbed.outside.programs import require

NOWHERE = "02:00:00:00:00:ff"  # a hardware address that nobody has


def _ip(*arguments):
    subprocess.run([require("ip"), *arguments], check=True)


class Host:
    def __init__(self, namespace, address):
        self.namespace = namespace
        self.address = address

    def ip(self, *arguments):
        _ip("-n", self.namespace, *arguments)

    @contextlib.contextmanager
    def entered(self):
        """Sockets, threads and processes that this thread makes meanwhile belong to the host."""
        with Path("/proc/thread-self/ns/net").open() as home:
            with Path("/run/netns", self.namespace).open() as namespace:
                _enter(namespace)
            try:
                yield
            finally:
                _enter(home)

    @contextlib.contextmanager
    def cut_from(self, *others):
        """Drops all packets between this host and the others, with no error to either side."""
        pairs = [pair for other in others for pair in ((self, other), (other, self))]
        for near, far in pairs:
            near.ip("neigh", "replace", far.address, "dev", "eth0", "lladdr", NOWHERE, "nud", "permanent")
        yield
        for near, far in pairs:
            near.ip("neigh", "del", far.address, "dev", "eth0")


class Network:
    """A set of hosts on one bridge. `hub` holds the bridge, and is a host too."""

    def __init__(self):
        self.hosts = []
        self._prefix = f"capq-{secrets.token_hex(4)}"

    def __enter__(self):
        self.hub = self._new_host()
        try:
            self.hub.ip("link", "add", "name", "eth0", "type", "bridge")
            self._bring_up(self.hub)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for host in self.hosts:
            _ip("netns", "del", host.namespace)

    def add_host(self):
        host, port = self._new_host(), f"port{len(self.hosts)}"
        self.hub.ip(
            "link", "add", "name", port, "type", "veth", "peer", "name", "eth0", "netns", host.namespace
        )
        self.hub.ip("link", "set", "dev", port, "master", "eth0", "up")
        self._bring_up(host)
        return host

    def _new_host(self):
        number = len(self.hosts) + 1
        _ip("netns", "add", f"{self._prefix}-{number}")
        self.hosts.append(Host(f"{self._prefix}-{number}", f"192.0.2.{number}"))
        return self.hosts[-1]

    def _bring_up(self, host):
        host.ip("address", "add", f"{host.address}/24", "dev", "eth0")
        for device in ("lo", "eth0"):
            host.ip("link", "set", "dev", device, "up")


def _enter(namespace):
    """Calls setns through ctypes, since os.setns needs Python 3.12."""
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
