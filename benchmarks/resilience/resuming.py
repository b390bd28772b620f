"""Kills a real engine under streams that stand at many points, and compares the resumed texts."""

import argparse
import asyncio
from functools import partial

from benchmarks.resilience.rig import audited_lab
from testbed.cut_streams import APIS, cut_and_resume
from testbed.outside.llama import LlamaServer
from testbed.outside.vllm import VllmServer

MAX_TOKENS = 32
ENGINES = {
    "vllm": lambda port, log, core: VllmServer(port, log, core=core, slots=16),
    "llama.cpp": lambda port, log, core: LlamaServer(port, 4, log),
}


async def measure(name, count):
    points = [(APIS[number % len(APIS)], 1 + number // 2 % (MAX_TOKENS - 4)) for number in range(count)]
    async with audited_lab() as lab:
        start = partial(ENGINES[name], log=lab.directory / "engines.log")
        with start(lab.port(), core=0) as victim, start(lab.port(), core=1) as survivor:
            await asyncio.gather(victim.until_loaded(), survivor.until_loaded())
            cuts, inside_characters = await cut_and_resume(lab, victim, survivor, points, MAX_TOKENS)
    print(
        f"{name}: {len(cuts)} streams finished, {inside_characters} of them cut inside a character;",
        f"{sum(cut.resumed.text == cut.uncut.text for cut in cuts)} have the uncut text,",
        f"and {sum(cut.resumed[1:] == cut.uncut[1:] for cut in cuts)} its usage",
    )
    for cut in cuts:
        if cut.resumed != cut.uncut:
            print(f"  {cut.api}, cut after {cut.after_events} events")
            for label, said in (("uncut", cut.uncut), ("resumed", cut.resumed)):
                print(f"    {label}: {said.text!r}, {said.prompt_tokens} + {said.output_tokens} tokens")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engines", nargs="*", default=list(ENGINES))
    parser.add_argument("--points", type=int, default=52)
    arguments = parser.parse_args()
    for engine in arguments.engines:
        asyncio.run(measure(engine, arguments.points))
