"""Cuts a real engine's streams at many points, for each feature, and compares them with the uncut answers."""

import argparse
import asyncio
from collections import Counter

from benchmarks.resilience.rig import audited_lab
from testbed.cut_streams import cut_and_resume
from testbed.outside.ollama import OllamaServer
from testbed.outside.thinking import thinking_llama, thinking_vllm
from testbed.sdks import MODEL, Question

ENGINES = {"vllm": thinking_vllm, "llama.cpp": thinking_llama, "ollama": OllamaServer}

CHATS = ("chat", "messages", "responses")
OLLAMA = ("ollama_chat", "ollama_generate")
GREEDY = {"temperature": 0}
BREAD = Question("How is bread made?", GREEDY)
CODE = Question('Write a Python function named café that prints "déjà vu".', GREEDY)
STOPPED = BREAD._replace(stop=("User:", "and then"), max_tokens=40)
PENALIZED = BREAD._replace(fields=GREEDY | {"frequency_penalty": 2, "presence_penalty": 1})
TRIP = {
    "type": "object",
    "properties": {
        "city": {"enum": ["Paris", "São Paulo"]},
        "country": {"enum": ["France", "Brazil"]},
        "travel_by": {"enum": ["night train", "plane"]},
        "is_return": {"type": "boolean"},
    },
    "required": ["city", "country", "travel_by", "is_return"],
    "additionalProperties": False,
}
TOOL = {"name": "book_trip", "description": "Books a trip.", "parameters": TRIP}
BOOKING = Question("Book a trip to Paris by night train.", GREEDY, max_tokens=64)
FEATURES = {
    "plain": (CODE, (*CHATS, "completions", *OLLAMA)),
    "stop strings": (STOPPED, ("chat", "messages", "completions", *OLLAMA)),
    "penalties": (PENALIZED, ("chat", "completions", *OLLAMA)),
    "tools, text": (BREAD._replace(tool=TOOL), CHATS),
    "tools, call": (BOOKING._replace(tool=TOOL, must_call=True), CHATS),
    "JSON": (BOOKING._replace(schema=TRIP), (*CHATS, *OLLAMA)),
    "reasoning": (
        BREAD._replace(fields=GREEDY | {"chat_template_kwargs": {"enable_thinking": True}}, max_tokens=48),
        CHATS,
    ),
    "sampled": (BREAD._replace(fields={"temperature": 0.7}), (*CHATS, "completions")),
    "sampled, stop strings": (
        BREAD._replace(fields={"temperature": 0.7}, stop=("User:",)),
        ("chat", "messages", "completions"),
    ),
}


async def measure(name, engine, feature, count):
    question, apis = FEATURES[feature]
    if name == "llama.cpp" and question.schema:
        apis = ["chat"]  # Its other APIs ignore a schema.
    if not (asked := [(api, question) for api in apis if (api in OLLAMA) == (name == "ollama")]):
        return
    async with audited_lab() as lab:
        cuts = await cut_and_resume(lab, engine, engine, asked, count)
    is_greedy = question.fields["temperature"] == 0
    ways = Counter(cut.way for cut in cuts if cut.resumed)
    equal = f"; {sum(cut.resumed == cut.uncut for cut in cuts)} equal the uncut answer" * is_greedy
    print(f"{name}, {feature}: {len(cuts)} cut, {ways.total()} resumed {dict(ways)}{equal}", flush=True)
    print(f"  uncut: {cuts[0].uncut}")
    for cut in cuts:
        if not cut.resumed or (is_greedy and cut.resumed != cut.uncut):
            print(f"  {cut.api}, after {cut.after_events} events: {cut.not_resumed or difference(cut)}")
            if is_greedy and name != "ollama":
                print(f"    {await tie(engine, cut)}", flush=True)


def difference(cut):
    pairs = zip(cut.uncut._fields, cut.uncut, cut.resumed, strict=True)
    return "; ".join(f"{name} {new!r} for {old!r}" for name, old, new in pairs if old != new)


async def tie(engine, cut):
    """Asks the engine how far apart its two best tokens are, where the runs of a stream first part."""
    uncut, *others = (cut.runs[at].text for at in (0, 1, -1))
    if cut.resumed:
        uncut, *others = (
            said.reasoning + said.text + str(said.calls or "") for said in (cut.uncut, cut.resumed)
        )
    other = next((text for text in others if not uncut.startswith(text)), None)
    if other is None:
        return "no text differs"
    same = next(uncut[:size] for size in range(len(uncut), -1, -1) if other.startswith(uncut[:size]))
    if cut.api == "completions":
        path, body = "/v1/completions", cut.question.completions() | {"logprobs": 2}
    else:
        path, body = "/v1/chat/completions", cut.question.chat() | {"logprobs": True, "top_logprobs": 2}
    # Runs differ, so it may take several until one comes to that point.
    body |= cut.question.fields | {"model": MODEL}
    for runs in (1, 3, 4):
        for answer in await asyncio.gather(*(engine.post(path, body) for _ in range(runs))):
            written = ""
            for (best, high), (second, low) in best_two(answer.json()["choices"][0]["logprobs"]):
                if same[-24:] in (written + best)[:-1]:
                    return f"after {written[-24:]!r}, {best!r} leads {second!r} by {high - low:.3f}"
                written += best
    return f"no new run came to {same[-24:]!r}"


def best_two(logprobs):
    steps = logprobs.get("top_logprobs") or [
        {top["token"]: top["logprob"] for top in each["top_logprobs"]} for each in logprobs["content"]
    ]
    return [sorted(step.items(), key=lambda pair: -pair[1])[:2] for step in steps]


async def main(arguments):
    for name in arguments.engines:
        async with audited_lab() as lab:
            with ENGINES[name](lab.port(), lab.directory / "engine.log") as engine:
                await engine.until_loaded()
                for feature in arguments.feature or FEATURES:
                    await measure(name, engine, feature, arguments.points // (3 if name == "ollama" else 1))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engines", nargs="*", default=list(ENGINES))
    parser.add_argument("--feature", action="append", choices=FEATURES)
    parser.add_argument("--points", type=int, default=30, help="Ollama gets a third as many")
    asyncio.run(main(parser.parse_args()))
