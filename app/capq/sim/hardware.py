"""An engine's size and speed, and what it tells a router.

The default costs are fitted to the vLLM project's published timings of Llama-3.1-8B in bf16 on one H100
("The State of FP8 KV-Cache", April 2026): 6.44 ms for a step, 4.37e-8 s for each token of context, and about
0.65 s for a prompt of 20,000 tokens. How that divides into `prefill_s` and `attention_s` is an estimate, and
so are `load_s` and `sleep_s`. `wake_s` is the least that vLLM's blog gives for large models (October 2025).
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

from capq.sim.workload import BLOCK_TOKENS


class Reports(Enum):
    """Where an engine shows its cache hits."""

    USAGE = "usage"  # In each answer and in its counters. The router is also given its capacity.
    COUNTERS = "counters"  # Only in its counters, as vLLM does by default. The router learns its capacity.
    NOTHING = "nothing"


@dataclass(frozen=True)
class Hardware:
    kv_tokens: int = 450_000
    host_tokens: int = 0  # A second cache in host memory, to which every prompt is written too.
    max_seqs: int = 128
    step_tokens: int = 8192
    step_s: float = 0.0064  # For reading the weights.
    prefill_s: float = 2.4e-5  # For each new token.
    attention_s: float = 8.5e-10  # For each new token and each token before it.
    kv_read_s: float = 4.4e-8  # For each context token of a decoding request.
    load_s: float = 3e-6  # For each token that is taken from host memory.
    wake_s: float = 3.0  # From sleep, with its weights in host memory.
    sleep_s: float = 1.0
    block_tokens: int = BLOCK_TOKENS  # Of its cache, and of the workload's block ids.
    reports: Reports = Reports.USAGE

    def compute_s(self, start: int, tokens: int) -> float:
        """Gives the time to compute some tokens of a prompt, of which `start` are there already."""
        return tokens * (self.prefill_s + self.attention_s * (start + tokens / 2))
