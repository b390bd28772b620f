"""A real etcd of one member. It needs no event loop, so a fixture of any scope can own it."""

import json
import ssl
import urllib.request

from testbed.outside.programs import require
from testbed.outside.servers import start_server
from testbed.sockets import LOOPBACK, ReservedPort


class Etcd:
    """`with Etcd(directory) as etcd:` and then `etcd.url` or `etcd.address`.

    `tls` is a `TlsFiles` for the server; with a `ca` in it, clients need certificates from that authority.
    """

    def __init__(self, directory, tls=None, host=LOOPBACK):
        self._program = require("etcd")
        self._directory = directory
        self._tls = tls
        self._ports = ReservedPort(), ReservedPort(), ReservedPort()
        self._popen = None
        self._host = host
        self.address = f"{host}:{self._ports[0].number}"
        self.url = f"{'https' if tls else 'http'}://{self.address}"

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        for port in self._ports:
            port.close()

    def start(self):
        """Returns once it serves. After a `stop` it has its data and its address again."""
        peer, health = (f"http://{self._host}:{port.number}" for port in self._ports[1:])
        flags = {
            "data-dir": self._directory / "etcd",
            "listen-client-urls": self.url,
            "advertise-client-urls": self.url,
            "listen-peer-urls": peer,
            "initial-advertise-peer-urls": peer,
            "initial-cluster": f"default={peer}",
            "listen-metrics-urls": health,
            "heartbeat-interval": 20,
            "election-timeout": 100,  # it waits this long before it serves
            "unsafe-no-fsync": "true",  # a busy disk would make leases lapse
        }
        if tls := self._tls:
            flags |= {"cert-file": tls.cert, "key-file": tls.key or tls.cert}
            flags |= {"trusted-ca-file": tls.ca, "client-cert-auth": "true"} if tls.ca else {}
        log = self._directory / "etcd.log"
        self._popen = start_server(self._program, flags, log, lambda: _answers(f"{health}/health"))

    def stop(self):
        if self._popen:
            self._popen.kill()
            self._popen.wait()

    def call(self, path, context: ssl.SSLContext | None = None, **fields):
        """One call of the JSON gateway: `etcd.call("kv/range", key=BASE64)`."""
        with _opener(context).open(f"{self.url}/v3/{path}", json.dumps(fields).encode(), 30) as answer:
            return json.load(answer)


def _opener(context=None):
    handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
    return urllib.request.build_opener(*handlers)


def _answers(url):
    try:
        _opener().open(url, timeout=5).close()
    except urllib.error.HTTPError as error:
        error.close()
        return False
    except OSError:
        return False
    return True
