"""Writes SmolLM2-135M-Instruct as a GGUF file for llama.cpp: `make_gguf.py MODEL_FOLDER OUTPUT`.

llama.cpp's own converter needs PyTorch, which is ten times the size of this model. This one needs numpy.
"""

import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np

JSON_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json")
QUANTIZATION = gguf.GGMLQuantizationType.Q8_0

Json = dict[str, Any]


def convert(source: Path, output: Path) -> None:
    config, tokenizer, tokenizer_config = (json.loads((source / name).read_bytes()) for name in JSON_FILES)
    writer = gguf.GGUFWriter(output, arch="llama")
    writer.add_name(source.name)
    add_architecture(writer, config)
    add_tokenizer(writer, tokenizer, config)
    writer.add_chat_template(tokenizer_config["chat_template"])
    add_weights(writer, source / "model.safetensors", config)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def add_architecture(writer: gguf.GGUFWriter, config: Json) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_dimension_count(head_size(config))
    writer.add_rope_freq_base(config["rope_theta"])


def add_tokenizer(writer: gguf.GGUFWriter, tokenizer: Json, config: Json) -> None:
    ids, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    tokens = sorted(ids, key=ids.get)
    control = {added["content"] for added in tokenizer["added_tokens"] if added["special"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if t in control else gguf.TokenType.NORMAL for t in tokens]
    )
    writer.add_token_merges([" ".join(pair) if isinstance(pair, list) else pair for pair in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)  # The chat template starts the prompt itself.


def add_weights(writer: gguf.GGUFWriter, safetensors: Path, config: Json) -> None:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for original_name, weights in read_tensors(safetensors):
        name = names.get_name(original_name, try_suffixes=[".weight"])
        if name.endswith(("attn_q.weight", "attn_k.weight")):
            weights = pair_rotary_rows(weights, head_size(config))
        if weights.ndim == 1:  # llama.cpp wants the norms as float32.
            writer.add_tensor(name, weights)
        else:
            writer.add_tensor(name, gguf.quantize(weights, QUANTIZATION), raw_dtype=QUANTIZATION)


def read_tensors(safetensors: Path) -> Iterator[tuple[str, np.ndarray]]:
    """Reads a safetensors file: the length of a JSON index in eight bytes, the index, and the data."""
    with safetensors.open("rb") as file:
        index = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data = memoryview(file.read())
    index.pop("__metadata__", None)
    for name, entry in index.items():
        if entry["dtype"] != "BF16":
            raise ValueError(f"{name} is {entry['dtype']}, and only BF16 can be read")
        # numpy has no bfloat16, but one is just the upper half of a float32.
        halves = np.frombuffer(data[slice(*entry["data_offsets"])], dtype="<u2")
        yield name, np.left_shift(halves, 16, dtype=np.uint32).view(np.float32).reshape(entry["shape"])


def pair_rotary_rows(weights: np.ndarray, rows_per_head: int) -> np.ndarray:
    """Reorders rows, as Transformers rotates row i of a head with i + half, and llama.cpp neighbours."""
    rows = np.arange(len(weights)).reshape(-1, 2, rows_per_head // 2)
    return weights[rows.transpose(0, 2, 1).ravel()]


def head_size(config: Json) -> int:
    return config["hidden_size"] // config["num_attention_heads"]


def main(source: Path, output: Path) -> None:
    # The file gets its name only once it is whole, so an interrupted run leaves no broken model.
    with tempfile.TemporaryDirectory(dir=output.parent) as folder:
        scratch = Path(folder, output.name)
        convert(source, scratch)
        scratch.replace(output)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
