"""A real DNS server on loopback. It knows the names under `test.`, and refuses all others."""

import itertools
import signal
import subprocess

import dns.exception
import dns.message
import dns.query

from testbed.outside.programs import require
from testbed.sockets import LOOPBACK, ReservedPort
from testbed.waiting import eventually


class Dnsmasq:
    def __init__(self, directory, services=()):
        """Each of `services` is an SRV record: name, target, port and priority."""
        self._hosts = directory / "hosts"
        self._settings = directory / "dnsmasq.conf"
        self._settings.write_text("".join(f"srv-host={','.join(map(str, each))}\n" for each in services))
        self._port = ReservedPort()
        self._popen = None
        self._records = {}
        self._versions = itertools.count()
        self.address = self._port.address

    async def __aenter__(self):
        self._hosts.touch()
        await eventually(self._answers)
        return self

    async def __aexit__(self, *_):
        self._popen.kill()
        self._popen.wait()
        self._port.close()

    async def set(self, name, *addresses):
        """Replaces a name's A and AAAA records, and returns once they are served."""
        self._records[name] = addresses
        marker = f"version-{next(self._versions)}.test"
        lines = [f"{address} {name}\n" for name, each in self._records.items() for address in each]
        self._hosts.write_text("".join(lines) + f"{LOOPBACK} {marker}\n")
        self._popen.send_signal(signal.SIGHUP)
        await eventually(lambda: (answer := self._ask(marker)) and answer.answer)

    def _answers(self):
        """Only the TCP port is reserved, so it starts again if another process had the UDP one."""
        if self._popen is None or self._popen.poll() is not None:
            flags = [
                *("--no-daemon", "--no-resolv", "--no-hosts", "--local=/test/", "--bind-interfaces"),
                *(f"--conf-file={self._settings}", f"--addn-hosts={self._hosts}"),
                *(f"--listen-address={LOOPBACK}", f"--port={self._port.number}"),
            ]
            self._popen = subprocess.Popen([require("dnsmasq"), *flags], stderr=subprocess.DEVNULL)
        return self._ask("any.test")

    def _ask(self, name):
        try:
            return dns.query.tcp(dns.message.make_query(name, "A"), LOOPBACK, 5, self._port.number)
        except (OSError, EOFError, dns.exception.Timeout):
            return None
