"""Real SGLang servers behind `capq serve`, while they drain, die, stand still and hand prompts over.

Each start of a server is dear, so the tests are in the order that needs the fewest.
"""

import asyncio
import functools
import json
import re
import signal

import pytest

from capq.engines import engine_named
from scripts.cache import VLLM_MODEL
from testbed.cut_streams import cut_and_resume
from testbed.engine_stacks import ask, serve
from testbed.engines import MODEL
from testbed.handover import body_for
from testbed.metrics import totals
from testbed.prompts import CHAT, COMPLETIONS, MESSAGES, RESPONSES
from testbed.sdks import Question
from testbed.users import PATIENCE_S, Users
from testbed.waiting import eventually
from tests.real.conftest import SLOTS, loaded

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.timeout(900),
    # OpenAI's SDK warns of /v1/completions, which engines still serve.
    pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning"),
]

GREEDY = {"temperature": 0}
CODE = Question('Write a Python function named café that prints "déjà vu".', GREEDY, max_tokens=12)
STOPPED = Question("How is bread made?", GREEDY, max_tokens=16, stop=("User:", "mixture"))
SYSTEM = [{"type": "text", "text": text} for text in ("You are a baker.", "Answer like a pirate.")]
INSTRUCTED = Question("What is rye?", GREEDY | {"system": SYSTEM}, max_tokens=12)
BREAD = Question("How is bread made?", GREEDY, max_tokens=24)
LONG_TOKENS = 160
HEALTH_PATIENCE_S = 3  # That of its own health check, which is 20 s by default.


async def until_state(stack, engine, state):
    await eventually(lambda: stack.broker.state_of(engine), equals=state, timeout=PATIENCE_S)


async def test_a_rolling_restart_fails_no_request_and_computes_none_twice(lab, sglang_pair):
    stack, long_ones = await serve(lab, sglang_pair), []
    starts = {engine: len(engine.log.read_text()) for engine in sglang_pair}

    def received(*engines):
        """Lists the prompt and the limit of each chat that these have got. All the prompts differ."""
        logs = "".join(engine.log.read_text()[starts[engine] :] for engine in engines)
        return re.findall(r"Receive: .*?input_ids=(\[[\d, ]{50,}\]).*?'max_new_tokens': (\d+)", logs)

    def has_long_one(engine):
        return any(limit == str(LONG_TOKENS) for _, limit in received(engine))

    async with Users(stack.frontend.url, 2 * SLOTS + 2) as users:
        for number, engine, other in zip((9001, 9002), sglang_pair, sglang_pair[::-1], strict=True):
            # This one is silent for far longer than capq waits on a replica that is down.
            long_one = ask(f"{number}. Tell me a long story.", max_tokens=LONG_TOKENS, ignore_eos=True)
            await stack.broker.call("SetReplica", url=other.url, drained=True)
            long_ones.append(await stack.client().send(long_one))
            await eventually(functools.partial(has_long_one, engine), timeout=PATIENCE_S)
            await stack.broker.call("SetReplica", url=other.url, drained=False)
            engine.signal(signal.SIGTERM)
            await eventually(lambda engine=engine: not engine.is_running, timeout=PATIENCE_S)
            await engine.restart()
            await until_state(stack, engine, "UP")
        await users.until_served_by(sglang_pair[-1])
        await users.until_open_ones_end()
        ended = sum(chat.has_ended for chat in users.chats)

    assert users.failed == []
    assert [(await each).replica for each in long_ones] == [engine.url for engine in sglang_pair]
    assert [each.json["usage"]["completion_tokens"] for each in long_ones] == [LONG_TOKENS] * 2
    prompts = [prompt for prompt, _ in received(*sglang_pair)]
    assert len(prompts) == len(set(prompts)) >= ended + len(long_ones)
    print(f"{ended} chats; longest silence {max(chat.longest_silence_s for chat in users.chats):.1f} s")


async def test_a_message_that_it_aborts_arrives_whole(lab, sglang_pair):
    first, second = sglang_pair
    stack = await serve(lab, sglang_pair, settings={"defaults.health.eject_after": 100})
    body = body_for(MESSAGES, "Tell me a long story about a baker.", max_tokens=40, **GREEDY)

    async def abort_one():
        """Gives its text if it was resumed. If SGLang has joined two tokens in an event, nobody can tell."""
        await stack.broker.call("SetReplica", url=second.url, drained=True)
        answer = await stack.client().send(body | {"stream": True}, path=MESSAGES)
        await answer.until_body_has(b"text_delta")
        await stack.broker.call("SetReplica", url=second.url, drained=False)
        await stack.until_serving(second)
        await first.control("/abort_request", abort_all=True)
        await eventually(lambda: b"message_stop" in answer.body, timeout=PATIENCE_S)
        texts = [each["delta"]["text"] for each in answer.events if each["type"] == "content_block_delta"]
        if (end := answer.events[-2])["delta"]["stop_reason"] == "end_turn":
            assert end["usage"]["output_tokens"] > len(texts)
        return totals((await stack.client().get("/metrics")).text).get("capq_resumes_total") and "".join(
            texts
        )

    text = await eventually(abort_one, timeout=PATIENCE_S)

    assert text == (await second.post(MESSAGES, body)).json()["content"][0]["text"]


async def test_streams_outlive_it(lab, sglang_pair):
    asked = [(api, CODE) for api in ("chat", "completions", "responses", "messages")]
    asked += [("chat", STOPPED), ("messages", STOPPED), ("messages", INSTRUCTED)]
    victim, survivor = sglang_pair
    kill = functools.partial(victim.signal, signal.SIGKILL)

    cuts = await cut_and_resume(lab, victim, survivor, asked, 2 * len(asked), kill)

    assert len(cuts) == 2 * len(asked)
    for cut in cuts:
        # SGLang never tells that a stop sequence has ended a message. capq does, as the API has it.
        is_told = (cut.api, cut.question) == ("messages", STOPPED)
        assert cut.resumed == cut.uncut._replace(**{"reason": "stop_sequence mixture"} if is_told else {}), (
            cut[:6]
        )
    assert {cut.way for cut in cuts[len(asked) :]} == {"continued"}
    assert {"incomplete", "stop", "length", "max_tokens", "end_turn"} == {cut.uncut.reason for cut in cuts}


@pytest.fixture(scope="module")
def touchy(real_engines, tmp_path_factory):
    """A server whose health check soon gives up, and whose model asks for a repetition penalty."""
    model = tmp_path_factory.mktemp("model")
    for file in VLLM_MODEL.iterdir():
        if file.name == "generation_config.json":
            (model / file.name).write_text(
                json.dumps(json.loads(file.read_text()) | {"repetition_penalty": 1.05})
            )
        else:
            (model / file.name).symlink_to(file)
    server = real_engines.sglang(0)
    server.start(["--model-path", model], {"SGLANG_HEALTH_CHECK_TIMEOUT": HEALTH_PATIENCE_S})
    return loaded(server)


async def test_a_text_is_not_continued_under_a_penalty_that_only_the_server_knows_of(lab, touchy):
    sampled = BREAD._replace(fields={"temperature": 0.01})
    unpenalized = BREAD._replace(fields=GREEDY | {"repetition_penalty": 1})
    asked = [("chat", each) for each in (BREAD, sampled, unpenalized)]

    *_, replayed, refused, continued = await cut_and_resume(lab, touchy, touchy, asked, 2 * len(asked))

    assert (replayed.way, replayed.resumed) == ("replayed", replayed.uncut)
    assert refused.resumed is None and "repetition penalty" in refused.not_resumed
    assert (continued.way, continued.resumed) == ("continued", continued.uncut)


async def test_one_that_has_stood_still_is_unharmed_and_comes_back(lab, touchy):
    stack = await serve(lab, [touchy], settings={"defaults.health.models_interval": 1})
    await eventually(touchy.load, equals=(0, 0))

    async def unreceived():
        return (await touchy.get("/v1/loads")).json()["loads"][0]["num_unreceived_reqs"]

    touchy.signal_scheduler(signal.SIGSTOP)
    answer = await stack.client().send(ask())
    await eventually(unreceived, equals=2)  # The second is capq's test request.
    answer.leave()
    await asyncio.sleep(HEALTH_PATIENCE_S + 2)
    assert (await touchy.get("/ready")).status_code == 200

    assert (await touchy.get("/health")).status_code == 503  # So somebody else marks it unhealthy.
    await until_state(stack, touchy, "DOWN")
    touchy.signal_scheduler(signal.SIGCONT)

    await until_state(stack, touchy, "UP")
    assert (await stack.client().post(ask())).status == 200


async def test_every_api_is_handed_over(lab, real_engines):
    prefiller, decoder = pair = [real_engines.sglang(number) for number in range(2)]
    prefiller.start_as("prefill")
    decoder.start_as("decode", beside=prefiller)
    try:
        await asyncio.gather(*(engine.until_loaded() for engine in pair))
        client = (await serve(lab, pair)).client()

        for path in (CHAT, COMPLETIONS, RESPONSES, MESSAGES):
            text = "Count: one, two," if path == COMPLETIONS else "How is bread made?"
            fields = GREEDY | {"max_output_tokens" if path == RESPONSES else "max_tokens": 5}
            for streams in (False, True):
                answer = await client.post(body_for(path, text, stream=streams, **fields), path=path)
                assert (answer.status, answer.replica) == (200, decoder.url), answer
                assert (" four" if path == COMPLETIONS else " made") in answer.text  # It needs the prompt.

        several = ask(n=2, bootstrap_host="127.0.0.1", bootstrap_room=1)
        assert (await client.post(several)).json["error"]["code"] == "choices_not_split"
        path, test_request = engine_named("sglang").test_requests[0]
        for engine in pair:
            assert "(n > 1) is not supported" in (await engine.post(CHAT, several)).text
            assert (await engine.post(path, test_request | {"model": MODEL})).status_code == 200
    finally:
        for engine in pair:
            engine.kill()  # In these roles they keep a core busy while they are idle.
