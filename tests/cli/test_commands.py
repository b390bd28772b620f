"""The commands, as a person meets them."""

import json
import shlex

import pytest

from testbed.client import statuses
from testbed.waiting import eventually

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("serve", "Name some replicas"),
        ("serve capq.yaml", "Did you mean `--config capq.yaml`?"),
        ("serv", "Did you mean `capq serve`?"),
        ("serve 127.0.0.1:1 --capacity lots", "--capacity: defaults.capacity: expected a whole number"),
        ("serve http://127.0.0.1:port", "write it like http://gpu-1:8000"),
        ("serve --config missing.yaml", "cannot read missing.yaml"),
        ("serve 127.0.0.1:1 --set defaults.timeout.queue=1", "did you mean `timeouts`?"),
        ("frontend --on-broker-loss panic", "expected 'share', 'wait' or 'abort', not 'panic'"),
        ("broker 127.0.0.1:1 --host 0.0.0.0", "Set CAPQ_TOKEN"),
    ],
)
async def test_a_bad_command_gets_a_short_message(lab, line, message):
    process = lab.spawn(*line.split())

    assert await process.exit_code() != 0
    assert message in process.log
    assert len(process.log.splitlines()) <= 4


async def test_help_loads_every_command(lab):
    assert "simulate" in await lab.run("--help")


async def test_status_knows_a_frontends_port(lab):
    stack = await lab.stack()
    process = lab.spawn("status", "--broker", stack.frontend.url)

    assert await process.exit_code() == 1
    assert "that is a frontend's port" in process.log


async def test_an_empty_pool_changes_no_route_and_a_drained_one_says_so(lab):
    stack = await lab.stack()
    client, unlisted = stack.client(), {"model": "unlisted", "messages": []}

    await stack.broker.call("SetPool", name="empty")
    assert (await client.post(unlisted)).status == 200
    await stack.broker.call("SetPool", name="default", drained=True)
    assert "pool 'default' is drained" in (await client.post(unlisted)).text
    assert (await client.get("/health")).text == f"{stack.replica.url} DRAINED\n"


async def test_status_says_when_no_broker_answers(lab):
    address = lab.port().address
    process = lab.spawn("status", "--broker", address)

    assert await process.exit_code() == 1
    assert f"no capq broker answers at {address}" in process.log


async def test_start_up_prints_the_replicas_and_a_curl_line_that_works(lab):
    replica = await lab.replica()
    _, frontend = await lab.serve(replica.url)
    await eventually(lambda: "curl" in frontend.process.output)

    assert replica.url in frontend.process.output
    words = shlex.split(frontend.process.output.partition("Try")[2])
    client, path = lab.client(frontend.url), next(w for w in words if "://" in w).removeprefix(frontend.url)
    if "-d" in words:
        assert await statuses([await client.send(json.loads(words[-1]), path=path)]) == [200]
    else:  # its first probe was late
        await client.until_status(path, 200)


async def test_variables_stand_for_flags_but_a_kubernetes_service_link_does_not(lab):
    replica = await lab.replica()
    env = {"CAPQ_CAPACITY": "7", "CAPQ_PORT": "tcp://127.0.0.1:7770"}
    broker, _ = await lab.serve(replica.url, env=env)

    status = json.loads(await lab.run("status", "--json", "--broker", broker.address))

    (pool,) = status["pools"]
    assert (pool["name"], pool["in_flight"], pool["waiting"]) == ("default", 0, 0)
    assert [(each["url"], each["capacity"]) for each in pool["replicas"]] == [(replica.url, 7)]


async def test_status_and_explain_tell_of_a_waiting_request(lab):
    stack = await lab.stack(capacity=1)
    client = stack.client()
    stack.replica.hold()
    answers = [await client.send(headers={"x-request-id": "first"})]
    await stack.replica.next_call()
    answers.append(await client.send(headers={"x-request-id": "[bold]second"}))
    await stack.broker.until(waiting=1)
    at = ("--broker", stack.broker.address)

    assert "1 of 1 slots in use, 1 waiting" in await lab.run("status", *at)
    waiting = await lab.run("explain", "[bold]second", *at)
    assert "[bold]second" in waiting
    assert "waiting, number 1 in the queue" in waiting
    assert stack.replica.url in await lab.run("explain", "first", *at)

    stack.replica.release()
    assert await statuses(answers) == [200, 200]


async def test_a_broker_with_a_token_serves_only_those_who_have_it(lab):
    replica, secret = await lab.replica(), {"CAPQ_TOKEN": "marker-secret"}
    address = lab.port().address
    quick = {"broker.session.timeout": 2, "broker.session.margin": 0.1}
    lab.spawn(
        "broker",
        replica.url,
        "--port",
        address.rpartition(":")[2],
        "--admin-port",
        0,
        settings=quick,
        env=secret,
    )
    stranger = await lab.frontend(address, env={"CAPQ_TOKEN": "wrong"})
    member = await lab.frontend(address, env=secret)

    assert await statuses([await lab.client(member.url).send()]) == [200]
    await eventually(lambda: "the secret is wrong" in stranger.process.log)
    assert "refuses this frontend" in (await lab.client(stranger.url).post()).text
    await lab.client(stranger.url).until_status("/-/healthz", 503)
    status = lab.spawn("status", "--broker", address)
    assert await status.exit_code() == 1
    assert "this broker needs a secret" in status.log


async def test_a_recorded_trace_has_no_text_and_can_be_simulated(lab):
    trace = lab.directory / "trace.jsonl"
    stack = await lab.stack(settings={"broker.record_trace": trace})
    client, opening = stack.client(), {"role": "user", "content": "marker " * 1000}
    for more in ([], [{"role": "assistant", "content": "marker " * 1000}]):
        assert await statuses([await client.send({"messages": [opening, *more]})]) == [200]
    await eventually(lambda: trace.read_text().count("\n"), equals=2)

    first, second = map(json.loads, trace.read_text().splitlines())
    assert "marker" not in trace.read_text()
    assert (len(first["hash_ids"]), len(second["hash_ids"])) == (3, 6)
    assert second["hash_ids"][:3] == first["hash_ids"]
    assert "capq" in await lab.run("simulate", trace)
