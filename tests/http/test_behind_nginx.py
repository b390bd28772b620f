"""A stock nginx in front of capq does not buffer streams."""

import socket
import subprocess

import pytest

from testbed.outside.programs import require
from testbed.sockets import LOOPBACK
from testbed.waiting import eventually

pytestmark = pytest.mark.anyio

CONFIG = """
daemon off;
master_process off;
pid nginx.pid;
events {{}}
http {{
    access_log off;
    client_body_temp_path body;
    proxy_temp_path proxy;
    fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi;
    scgi_temp_path scgi;
    server {{
        listen {address};
        location / {{ proxy_pass {capq}; }}
    }}
}}
"""


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port.number)) == 0


async def test_each_event_passes_through_before_the_next_is_written(lab, tmp_path):
    nginx = require("nginx")
    stack, port, config = await lab.stack(), lab.port(), tmp_path / "nginx.conf"
    config.write_text(CONFIG.format(address=port.address, capq=stack.frontend.url))
    stack.replica.hold()

    with subprocess.Popen([nginx, "-p", tmp_path, "-c", config, "-e", "stderr"]) as process:
        try:
            await eventually(lambda: is_listening(port))
            answer, call = await stack.open_stream(lab.client(f"http://{port.address}"))
            await answer.until_body_has(call.stream())
            call.answer()

            assert (await answer).is_whole_chat_stream
        finally:
            process.kill()
