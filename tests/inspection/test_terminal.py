"""`capq status --watch`."""

import asyncio
import io

import grpc
import pytest
from rich.console import Console

from capq.cli import status_view
from capq.protocol.enums import ReplicaState
from capq.v1 import broker_pb2 as pb
from capq.v1 import broker_pb2_grpc
from testbed.broker import CLIENT_OPTIONS
from testbed.waiting import eventually


def lines_of(view, width):
    console = Console(file=io.StringIO(), width=width, markup=False)
    console.print(view)
    return console.file.getvalue().splitlines()


def troubled(pools, replicas, tenants):
    """The last replica of the last pool is down."""
    status = pb.GetStatusResponse(sessions=3)
    recent = {"first_tokens": 9, "first_token_mean_s": 12.5, "cache_hits": 1}
    for number in range(pools):
        pool = status.pools.add(name=f"pool-{number}", waiting=10_000, longest_wait_s=30, recent=recent)
        for index in range(replicas):
            url = f"http://gpu-{index}.pool-{number}.inference.svc.cluster.local:8000"
            row = pool.replicas.add(
                url=url, state=ReplicaState.UP.value, zone="europe-west4-a", recent=recent
            )
            row.capacity, row.in_flight, row.pending_prefill_s = 256, 128, 0.25
    row.state = ReplicaState.DOWN.value
    for _ in range(20):
        status.findings.add(suspect=pb.SUSPECT_REPLICA, subject=row.url, text="long " * 50, severe=True)
    for number in range(tenants):
        status.tenants.add(name=f"tenant-{number}" * 5, weight=1, waiting=number)
    return status


@pytest.mark.parametrize(
    ("is_compiled", "plain_frontends", "words"),
    [
        (True, 0, "compiled"),
        (False, 2, "plain"),
        (True, 1, "compiled broker, 1 of 2 workers plain"),
        (False, 0, "plain broker, 0 of 2 workers plain"),
    ],
)
def test_it_says_which_form_the_fleet_runs(is_compiled, plain_frontends, words):
    status = troubled(1, 1, 0)
    status.is_compiled, status.frontends, status.plain_frontends = is_compiled, 2, plain_frontends

    lines = lines_of(status_view.glance(status, "", 160, 50), 160)

    assert any(line.rstrip().endswith(f"3 sessions, {words}") for line in lines), lines


@pytest.mark.parametrize("size", [(80, 24), (160, 50)])
@pytest.mark.parametrize(("pools", "replicas", "tenants"), [(1, 1, 0), (1, 1000, 50), (3, 9, 2), (200, 5, 0)])
def test_the_live_view_fits_the_screen_and_keeps_the_worst(size, pools, replicas, tenants):
    width, height = size

    lines = lines_of(
        status_view.glance(troubled(pools, replicas, tenants), "no answer", width, height), width
    )

    assert len(lines) <= height
    assert "Queue ok   Replicas TROUBLE" in lines[1]
    (down,) = (line for line in lines if " down " in line)
    assert f"gpu-{replicas - 1}." in down
    assert all(figure in down for figure in ("128/256", "250 ms", "12.5 s", "100%"))
    assert not tenants or any(f"tenant-{tenants - 1}" in line for line in lines)


def test_long_names_keep_what_differs_and_the_first_finding_its_advice():
    status = pb.GetStatusResponse()
    status.findings.add(suspect=pb.SUSPECT_FRONTEND, text="None is left.", advice="Start one.", severe=True)
    pool = status.pools.add(name="chat")
    for number in range(13):
        url = f"http://vllm-llama-3-70b-instruct-awq-production-{number}.inference.svc.cluster.local:8000"
        pool.replicas.add(url=url, state=ReplicaState.UP.value, role="decode", capacity=256)

    text = "\n".join(lines_of(status_view.glance(status, "", 80, 24), 80))

    assert all(f"production-{number}." in text for number in range(13))
    assert all(each in text for each in ("Frontends TROUBLE", "Start one.", "decode"))


def test_names_are_neither_markup_nor_escape_sequences():
    status = pb.GetStatusResponse(standby=True, leader="[b]roker:7771")
    status.pools.add(name="[red]chat").replicas.add(url="http://a", models=["\x1b[2Jmodel"])

    for view in (status_view.full(status, 200), status_view.glance(status, "", 200, 50)):
        text = "\n".join(lines_of(view, 200))
        assert all(each in text for each in ("a standby; [b]roker:7771 leads", "[red]chat", "[2Jmodel"))
        assert "\x1b" not in text


@pytest.mark.anyio
async def test_a_stream_ends_cleanly_with_its_broker_and_the_command_goes_on_with_the_next(lab):
    broker = await lab.broker((await lab.replica()).url)
    watch = lab.spawn("status", "--watch", "--broker", broker.address)
    await eventually(lambda: "Pool default" in watch.output)

    with grpc.insecure_channel(broker.address, CLIENT_OPTIONS) as channel:
        stream = broker_pb2_grpc.BrokerServiceStub(channel).WatchStatus(pb.WatchStatusRequest())
        await asyncio.to_thread(next, stream)
        await lab.restart(broker)
        await asyncio.to_thread(list, stream)
        assert stream.code() is grpc.StatusCode.OK
    await broker.call("SetPool", name="added-later")

    await eventually(lambda: "Pool added-later" in watch.output)
    assert "The broker is away" in watch.output
