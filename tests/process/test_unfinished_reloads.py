"""A SIGHUP that comes too early, for the file or for the process, does no harm."""

import os
import signal

import pytest

from testbed.waiting import eventually

pytestmark = pytest.mark.anyio


async def test_a_file_that_is_cut_short_changes_nothing(lab):
    first, second = await lab.replicas(2)
    whole = f"pools:\n  chat:\n    capacity: 32\n    replicas:\n      - {first.url}\n"
    whole += f"  code:\n    replicas:\n      - {second.url}\n"
    lab.config_file.write_text(whole)
    broker = await lab.broker("--config", lab.config_file)
    ends = "chat:\n", "capacity: 32\n", "replicas:", "replicas:\n", "  - ", first.url[:-1], "code:\n"
    cuts = [whole[: whole.index(end) + len(end)] for end in ends] + ["pools:\n  new:\n    replicas:\n"]

    for times, cut in enumerate(cuts, 1):
        lab.config_file.write_text(cut)
        broker.process.signal(signal.SIGHUP)
        await broker.process.until_logged("Reload failed", times)

    assert list(await broker.replicas()) == [first.url, second.url]
    lab.configure(pools={"chat": {"replicas": []}, "code": {"replicas": [second]}})
    broker.process.signal(signal.SIGHUP)
    await broker.until_state(first, None)


async def test_the_log_names_what_a_reload_removed_changed_and_added_and_no_secret(lab):
    first, second = await lab.replicas(2)
    start = "pools:\n  chat:\n    capacity: {}\n    replicas: [{}]\ntenants:\n  a:\n    keys: [{}]\n"
    rest = "    requests_per_minute: 600\n  b:\n    keys: [sk-other]\n"
    lab.config_file.write_text(start.format(4, first.url, "sk-old") + rest)
    broker = await lab.broker("--config", lab.config_file)

    lab.config_file.write_text(start.format(8, second.url, "sk-new"))
    for times in (1, 2):
        broker.process.signal(signal.SIGHUP)
        await broker.process.until_logged("Reloaded", times)

    log = broker.process.log
    assert f"removed pools.chat.replicas.{first.url}; tenants.a.requests_per_minute (600); tenants.b\n" in log
    assert "changed pools.chat.capacity from 4 to 8; tenants.a.keys\n" in log
    assert f"added pools.chat.replicas.{second.url}\n" in log
    assert (log.count("nothing in it had changed"), "sk-" in log) == (1, False)


async def test_sighup_during_start_up_does_not_end_it(lab, launch):
    replica, log = await lab.replica(), lab.directory / "log"
    os.mkfifo(lab.config_file)  # The start waits here, until the test has signalled.
    with log.open("wb") as output:
        arguments = "--config", lab.config_file, "--port", 0, "--admin-port", 0
        process = launch("broker", *arguments, stdout=output, stderr=output)
    text = f"pools: {{chat: {{replicas: ['{replica.url}']}}}}\n"

    with lab.config_file.open("w") as pipe:
        process.send_signal(signal.SIGHUP)
        lab.config_file.unlink()
        lab.config_file.write_text(text)
        pipe.write(text)

    await eventually(lambda: "Reloaded" in log.read_text())
    assert process.poll() is None
