"""Real engines whose small model reasons and takes tools, by means of a template with examples."""

import json
from pathlib import Path

from scripts.cache import VLLM_MODEL
from testbed.outside.llama import LlamaServer
from testbed.outside.programs import require_folder
from testbed.outside.vllm import VllmServer

TEMPLATE = Path(__file__).with_name("thinking.jinja")

# vLLM's parsers need a token for each mark. The model has none, so two of its words get a new spelling.
MARKS = {"Note": "<think>", "Answer": "</think>"}


def thinking_llama(port, log):
    return LlamaServer(port, 4, log, ["--chat-template-file", TEMPLATE, "--reasoning", "off"])


def thinking_vllm(port, log):
    flags = ["--chat-template", TEMPLATE, "--default-chat-template-kwargs", {"enable_thinking": False}]
    flags += ["--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--reasoning-parser", "qwen3"]
    flags += ["--tokenizer", respelled_tokenizer(log.with_suffix(""), MARKS)]
    return VllmServer(port, log, slots=32, flags=flags)


def respelled_tokenizer(folder, marks):
    """Writes a copy of the model's tokenizer, in which each mark always gives the token of its word."""
    model = require_folder(VLLM_MODEL)
    tokenizer = json.loads((model / "tokenizer.json").read_text())
    bpe, added = tokenizer["model"], tokenizer["added_tokens"]
    for word, mark in marks.items():
        bpe["vocab"][mark] = bpe["vocab"].pop(word)
        added.append(added[0] | {"id": bpe["vocab"][mark], "content": mark, "special": False})
    bpe["merges"] = [
        each for each in bpe["merges"] if marks.keys().isdisjoint([*each.split(), each.replace(" ", "")])
    ]
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    config = json.loads((model / "tokenizer_config.json").read_text())
    config["added_tokens_decoder"] = {each.pop("id"): each for each in added}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder
