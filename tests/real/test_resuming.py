"""Streams of the official SDKs outlive a real engine that is killed, or that aborts them."""

import asyncio
import contextlib
import functools
import signal

import pytest

from testbed.cut_streams import cut_and_resume
from testbed.outside.llama import LlamaServer
from testbed.sdks import MODEL, PATIENCE_S, Question, Sdks
from testbed.waiting import eventually

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.timeout(900),
    # OpenAI's SDK warns of /v1/completions, which engines still serve.
    pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning"),
]

GREEDY = {"temperature": 0}
# Its answers have spaces, blank lines, indentation and characters of several bytes.
CODE = Question('Write a Python function named café that prints "déjà vu".', GREEDY, max_tokens=16)
PLAIN = [(api, CODE) for api in ("chat", "completions", "responses", "messages")]
# vLLM holds back as many characters as a stop string has, so such a text is cut inside a token.
STOPPED = Question("How is bread made?", GREEDY, max_tokens=16, stop=("User:",))
PENALIZED = Question("Say apple ten times.", GREEDY | {"frequency_penalty": 2}, max_tokens=16)
STORED = CODE._replace(fields=GREEDY | {"store": True})


async def kill_under(lab, victim, survivor, asked):
    kill = functools.partial(victim.signal, signal.SIGKILL)
    cuts = await cut_and_resume(lab, victim, survivor, asked, 2 * len(asked), kill)
    assert len(cuts) == 2 * len(asked)
    return cuts


@pytest.mark.parametrize("api", ["messages", "responses"])
async def test_an_answer_that_vllm_aborts_arrives_whole(lab, vllm_pair, api):
    """A stream of that API runs beside a message that is not streamed."""
    first, second = vllm_pair
    question = Question("Tell me a long story about a baker.", GREEDY, max_tokens=80)
    broker, frontend = await lab.serve(first.url, second.url, "--capacity", 2)
    for engine in vllm_pair:
        await eventually(lambda each=engine: broker.state_of(each), equals="UP", timeout=PATIENCE_S)
    await broker.call("SetReplica", url=second.url, drained=True)

    async def count(name, **labels):
        return (await first.metrics(**labels))[f"vllm:{name}_total"]

    async def both_have_begun():
        return await first.load() == (2, 0) and await count("generation_tokens") > tokens_before + 8

    tokens_before = await count("generation_tokens")
    async with (
        contextlib.aclosing(Sdks(frontend.url)) as sdks,
        contextlib.aclosing(Sdks(second.url)) as direct,
    ):
        uncut = asyncio.create_task(direct.ask(api, question, {}))
        streamed = asyncio.create_task(sdks.ask(api, question, {}))
        body = question.messages() | GREEDY | {"model": MODEL}
        whole = await lab.client(frontend.url).send(body, path="/v1/messages")
        await eventually(both_have_begun, timeout=PATIENCE_S)
        await broker.call("SetReplica", url=second.url, drained=False)
        try:
            await first.post("/pause?mode=abort")
            uncut, streamed = await asyncio.gather(uncut, streamed)
            await broker.until(in_flight=0)
        finally:
            await first.post("/resume")

    assert streamed == uncut and uncut.output_tokens == question.max_tokens
    assert (await whole).json["content"][0]["text"] == uncut.text
    assert whole.headers["x-capq-replica"] == second.url


async def test_streams_outlive_vllm(lab, vllm_pair):
    asked = [*PLAIN, ("chat", STOPPED), ("messages", STOPPED), ("chat", PENALIZED), ("responses", STORED)]

    cuts = await kill_under(lab, *vllm_pair, asked)

    for cut in cuts:
        if cut.question is STORED:
            assert cut.resumed is None and "would have stored it" in cut.not_resumed
        else:
            assert cut.resumed == cut.uncut, cut[:6]
    ways = {(cut.question.task, cut.way) for cut in cuts[len(asked) :] if cut.resumed}
    assert ways == {(CODE.task, "continued"), (STOPPED.task, "continued"), (PENALIZED.task, "replayed")}


async def test_streams_outlive_llama_cpp(lab, llama_cpp, tmp_path):
    # Its arithmetic depends on the batch, so only an answer with no near tie is the same each time.
    sentence = "The quick brown fox jumps over the lazy dog near the old café by the river."
    repeating = Question(f"Repeat this sentence: {sentence}", GREEDY, max_tokens=20)
    with LlamaServer(lab.port(), 2, tmp_path / "victim.log") as victim:
        await victim.until_loaded()

        cuts = await kill_under(lab, victim, llama_cpp, [(api, repeating) for api, _ in PLAIN])

    assert [cut.resumed for cut in cuts] == [cut.uncut for cut in cuts]
