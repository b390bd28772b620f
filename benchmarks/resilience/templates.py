"""Runs the proof of a continued prompt on real vLLM, against the chat templates of common models."""

import argparse
import asyncio
from pathlib import Path

from benchmarks.resilience.rig import audited_lab
from benchmarks.size import sized
from benchmarks.vllm import MODEL, Server
from capq.apis.translation import CHAT
from capq.engines.vllm import ENGINE
from capq.frontend.resuming.plan import CannotResume
from capq.frontend.resuming.proof import Prover
from testbed.outside.thinking import MARKS, respelled_tokenizer

PLAIN = "llama3_1 qwen2_5 qwen3_instruct_2507 qwen3_coder gemma3 mistral_nemo phi4 deepseekv3_v3"
THINKING = (
    "qwen3 qwen3_thinking_2507 qwen3_5_think glm4moe glm4_7 deepseek_r1_distill gemma4_v5 smollm3 gptoss"
)
# Like those models' own tokenizers, this one then keeps a blank line whole, whatever follows it.
BLANK_LINE = {"ĊĊ": "\n\n"}
QUESTION = {"role": "user", "content": "How is bread made?"}
THOUGHT, TEXT = "The user asks about bread", "Bread is baked in"


class Vllm:
    """Stands in for a `Witness`. `prompt` takes another route than the proof does: that of a real chat."""

    def __init__(self, server):
        self._server = server

    async def post(self, path, question):
        answer = await self._server.post(path, question)
        if not answer.is_success:
            raise CannotResume(f"{path} gave {answer.status_code}")
        return answer.json()

    async def prompt(self, chat):
        tokens = (await self.post("/v1/chat/completions/render", chat))["token_ids"]
        return (await self.post("/detokenize", {"tokens": tokens}))["prompt"]

    async def finished(self, chat, reasoning):
        answer = {"role": "assistant", "reasoning": reasoning or None, "content": f"{TEXT} an oven."}
        return await self.prompt(chat | {"messages": [QUESTION, answer], "add_generation_prompt": False})


async def verdict(vllm, chat, reasoning, text):
    prover = Prover(vllm, ENGINE.continuing)
    await prover.translate(chat, CHAT, 0)
    try:
        extension = await prover.extend(reasoning, text, len(text))
    except CannotResume:
        return "refused"
    old, new = await vllm.prompt(chat), await vllm.prompt(extension.fields)
    is_right = new == old + text
    if reasoning:  # The marks round it must be those of a finished answer.
        whole = await vllm.finished(chat, reasoning)
        is_right = new.startswith(old) and whole.startswith(f"{new} an oven.") and reasoning in new
    return f"proved {new[len(old) :]!r}" if is_right else f"WRONG {new!r}"


async def row(vllm, fields, thinks):
    chat = {"model": MODEL, "messages": [QUESTION], **fields}
    plain, thinking = (chat | {"chat_template_kwargs": {"enable_thinking": each}} for each in (False, True))
    # A model begins its answer as its template begins a finished one.
    lead = (await vllm.finished(plain, "")).removeprefix(await vllm.prompt(plain)).partition(TEXT)[0]
    cuts = [(plain, "", lead * lead.isspace() + TEXT)]
    if thinks:
        old = await vllm.prompt(thinking)
        opening, shown, _ = (await vllm.finished(thinking, THOUGHT)).removeprefix(old).partition(THOUGHT)
        opening = opening if shown else "" if old.rstrip().endswith("<think>") else "<think>\n"
        cuts += [(thinking, "", opening + THOUGHT), (thinking, f"{THOUGHT}.", TEXT)]
    return " | ".join([await verdict(vllm, *cut) for cut in cuts])


async def main(folder):
    async with audited_lab() as lab:
        tokenizer = respelled_tokenizer(lab.directory / "tokenizer", MARKS | BLANK_LINE)
        flags = ["--tokenizer", tokenizer, "--trust-request-chat-template", "--enable-scale-out"]
        print("template | plain text | an unparsed thought | text after parsed reasoning")
        with Server(lab.port(), lab.directory / "vllm.log", flags=flags) as server:
            await server.until_loaded()
            for name in sized(f"{PLAIN} {THINKING}".split(), ["qwen3"]):
                fields = {"chat_template": (folder / f"{name}.jinja").read_text()}
                print(f"{name} | {await row(Vllm(server), fields, name in THINKING.split())}", flush=True)
            # For this model vLLM has code of its own, and no template.
            await server.restart([*flags, "--tokenizer-mode", "deepseek_v32"])
            print(f"deepseek_v32 | {await row(Vllm(server), {}, thinks=True)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="trl/chat_templates, from the unpacked wheel of TRL")
    asyncio.run(main(parser.parse_args().folder))
