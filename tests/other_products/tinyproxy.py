"""Debian's tinyproxy on loopback, which lets through only what is for the given ports there."""

import socket
import subprocess

from testbed.outside.programs import require
from testbed.sockets import LOOPBACK
from testbed.waiting import eventually

LOGIN = "capq:sesame"


class Tinyproxy:
    def __init__(self, directory, port, allowed_ports):
        self.port = port.number
        self.url = f"http://{LOGIN}@{port.address}"
        self._log, config, allowed = (directory / f"tinyproxy.{kind}" for kind in ("log", "conf", "filter"))
        allowed.write_text("".join(rf"^(http://)?127\.0\.0\.1:{each}(/|$)" + "\n" for each in allowed_ports))
        config.write_text(
            f"""
            Listen {LOOPBACK}
            Port {port.number}
            BasicAuth {LOGIN.replace(":", " ")}
            Filter "{allowed}"
            FilterURLs On
            FilterExtended On
            FilterDefaultDeny Yes
            LogLevel Connect
            LogFile "{self._log}"
            Timeout 120
        """.rstrip()
            + "\n"
        )
        command = [require("tinyproxy"), "-d", "-c", config]
        self._popen = subprocess.Popen(command, stdout=subprocess.DEVNULL)

    def has_seen(self, request_line):
        return request_line in self._log.read_text()

    async def until_listening(self):
        def is_listening():
            assert self._popen.poll() is None, "tinyproxy exited"
            with socket.socket() as probe:
                return probe.connect_ex((LOOPBACK, self.port)) == 0

        await eventually(is_listening)

    def kill(self):
        self._popen.kill()
        self._popen.wait()
