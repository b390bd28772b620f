"""Streams of the official SDKs outlive a real engine that is killed."""

import pytest

from testbed.cut_streams import APIS, cut_and_resume
from testbed.outside.llama import LlamaServer

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.timeout(900),
    # OpenAI's SDK warns of /v1/completions, which engines still serve.
    pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning"),
]

MAX_TOKENS = 16
POINTS = [(api, events) for number, api in enumerate(APIS) for events in (1 + number, 8 + number)]


async def check(lab, victim, survivor):
    cuts, _ = await cut_and_resume(lab, victim, survivor, POINTS, MAX_TOKENS)

    for cut in cuts:
        assert cut.resumed[1:] == cut.uncut[1:] == (cut.uncut.prompt_tokens, MAX_TOKENS), cut
    return sum(cut.resumed.text == cut.uncut.text for cut in cuts)


async def test_streams_outlive_vllm(lab, vllm_pair):
    assert await check(lab, *vllm_pair) == len(POINTS)


async def test_streams_outlive_llama_cpp(lab, llama_cpp, tmp_path):
    with LlamaServer(lab.port(), 2, tmp_path / "victim.log") as victim:
        await victim.until_loaded()

        # Its arithmetic depends on the batch, so even at temperature 0 a near tie may go the other way.
        assert await check(lab, victim, llama_cpp) >= len(POINTS) // 2
