"""The engine model's costs, measured on a GPU and printed beside its defaults.

    PYTHONPATH=broker python benchmarks/routing/gpu_costs.py

It needs PyTorch and a card of 80 GB, and capq need not be installed. It times engine steps of a model with
the shape of Llama-3.1-8B, in bf16, with random weights. Each step is one CUDA graph, so no scheduler is
timed. The cache is not paged, and the requests that decode together have contexts of one length.
"""

import argparse
import statistics
import time
from typing import NamedTuple

import torch
from torch.nn.functional import linear, rms_norm, silu

from capq.sim.hardware import Hardware

LAYERS, WIDTH, MLP_WIDTH, VOCABULARY = 32, 4096, 14_336, 128_256
HEADS, KV_HEADS, HEAD_WIDTH = 32, 8, 128
MATRICES = [  # Of one layer: QKV, output, gate and up, down.
    ((HEADS + 2 * KV_HEADS) * HEAD_WIDTH, WIDTH),
    (WIDTH, WIDTH),
    (2 * MLP_WIDTH, WIDTH),
    (WIDTH, MLP_WIDTH),
]
LAYER_WEIGHTS = LAYERS * sum(rows * columns for rows, columns in MATRICES)
KV_BYTES_PER_TOKEN = LAYERS * 2 * KV_HEADS * HEAD_WIDTH * 2
KV_TOKENS = 400_000
COSTS = ("step_s", "prefill_s", "attention_s", "kv_read_s")


class Step(NamedTuple):
    """Some requests decode a token each, and one computes `new` tokens of a prompt after `cached`."""

    decoding: int = 0
    context: int = 0
    new: int = 0
    cached: int = 0

    def terms(self):
        """Gives what the engine model multiplies each of COSTS by."""
        return [1, self.new, self.new * (self.cached + self.new / 2), self.decoding * self.context]

    def modelled_s(self, costs):
        return sum(term * costs[name] for name, term in zip(COSTS, self.terms(), strict=True))

    def flop(self):
        _, _, pairs, read = self.terms()
        logits = (self.decoding + bool(self.new)) * VOCABULARY * WIDTH
        return 2 * ((self.decoding + self.new) * LAYER_WEIGHTS + logits + 2 * LAYERS * WIDTH * (pairs + read))

    def least_bytes(self):
        kv_tokens = self.decoding * self.context + self.cached + self.new
        return 2 * (LAYER_WEIGHTS + VOCABULARY * WIDTH) + kv_tokens * KV_BYTES_PER_TOKEN


DECODES = [
    Step(decoding, context)
    for decoding in (1, 8, 32, 128)
    for context in (512, 2048, 8192, 32_768, 98_304)
    if decoding * context <= KV_TOKENS
]
PREFILLS = [
    Step(new=new, cached=cached) for new in (128, 512, 2048, 8192) for cached in (0, 8192, 32_768, 98_304)
]
# Each has as many tokens as one of PREFILLS, since an engine fills a step up to a round budget.
MIXED = [
    Step(decoding, context, tokens - decoding, 8192)
    for decoding, context in ((32, 8192), (128, 2048))
    for tokens in (512, 2048, 8192)
]
LONG_PROMPT = [Step(new=min(8192, 20_000 - cached), cached=cached) for cached in range(0, 20_000, 8192)]


def noise(*shape, scale=1.0):
    return torch.empty(shape, dtype=torch.bfloat16, device="cuda").normal_(std=scale)


@torch.compile(dynamic=False)
def add_and_norm(stream, update, gain):
    stream = stream + update
    return stream, rms_norm(stream, (WIDTH,), gain, 1e-5)


@torch.compile(dynamic=False)
def rotate_and_store(qkv, cos, sin, cache, slots):
    """Applies the rotary embedding, caches the keys and values, and returns the queries."""

    def rotated(heads):
        low, high = heads.chunk(2, -1)
        return heads * cos + torch.cat([-high, low], -1) * sin

    queries, keys, values = qkv.unflatten(1, (-1, HEAD_WIDTH)).split([HEADS, KV_HEADS, KV_HEADS], 1)
    cache[slots] = torch.stack([rotated(keys), values], 1)
    return rotated(queries)


@torch.compile(dynamic=False)
def gated(gate_and_up):
    gate, up = gate_and_up.chunk(2, -1)
    return silu(gate) * up


@torch.compile(dynamic=False)
def merged(first, first_lse, second, second_lse):
    """Joins attention over two ranges of keys, by the logarithm of each range's softmax sum."""
    share = torch.sigmoid(second_lse - first_lse).view(*first.shape[:3], 1)
    return (first + share * (second - first)).to(first.dtype)


# The kernels take [request, head, token, width], where the queries are of the keys' last tokens.
def flash(queries, keys, values):
    """FlashAttention-2. This operator aligns its causal mask to the lower right."""
    return torch.ops.aten._scaled_dot_product_flash_attention(queries, keys, values, is_causal=True)[0]


def cudnn(queries, keys, values):
    """PyTorch gives cuDNN only an upper-left mask, so the cached tokens get a call of their own."""

    def attend(tokens, *, is_causal, with_lse=True):
        inputs = queries, keys[:, :, tokens], values[:, :, tokens]
        return torch.ops.aten._scaled_dot_product_cudnn_attention(*inputs, None, with_lse, 0.0, is_causal)[:2]

    new = queries.size(2)
    if new in (1, keys.size(2)):
        return attend(slice(None), is_causal=new > 1, with_lse=False)[0]
    return merged(*attend(slice(-new), is_causal=False), *attend(slice(-new, None), is_causal=True))


def plain(queries, keys, values):
    """The reference, in float32."""
    keys, values = (each.float().repeat_interleave(HEADS // KV_HEADS, 1) for each in (keys, values))
    scores = queries.float() @ keys.mT / HEAD_WIDTH**0.5
    unseen = torch.ones_like(scores, dtype=torch.bool).triu(keys.size(2) - queries.size(2) + 1)
    return scores.masked_fill(unseen, -torch.inf).softmax(-1) @ values


KERNELS = {"cudnn": cudnn, "flash": flash}


def attention(kernel, queries, cache, requests):
    """Runs a kernel on rows of tokens, which the requests share equally."""
    keys, values = cache.unflatten(0, (requests, -1)).permute(2, 0, 3, 1, 4)
    output = kernel(queries.unflatten(0, (requests, -1)).transpose(1, 2), keys, values)
    return output.transpose(1, 2).reshape(-1, WIDTH)


def check(kernel):
    for requests, new, cached in ((8, 1, 511), (1, 512, 0), (1, 480, 1024)):
        queries = noise(requests * new, HEADS, HEAD_WIDTH)
        cache = noise(requests * (cached + new), 2, KV_HEADS, HEAD_WIDTH)
        got, expected = (attention(each, queries, cache, requests) for each in (kernel, plain))
        error = (got - expected).norm() / expected.norm()
        assert error < 0.01, f"{kernel.__name__} is off by {error:.1%} for {new} tokens after {cached}"


def median_s(work, seconds=0.5):
    """Times work back to back. The first half warms up, since a busy card lowers its clock."""
    times_s, until = [], time.monotonic() + 2 * seconds
    while len(times_s) < 6 or time.monotonic() < until:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        work()
        end.record()
        end.synchronize()
        times_s.append(start.elapsed_time(end) / 1000)
    return statistics.median(times_s[len(times_s) // 2 :])


class Model:
    def __init__(self, decode_kernel, prefill_kernel):
        self.decode_kernel, self.prefill_kernel = decode_kernel, prefill_kernel
        self.embedding, self.gain = noise(VOCABULARY, WIDTH), 1 + noise(WIDTH, scale=0.1)
        self.head = noise(VOCABULARY, WIDTH, scale=WIDTH**-0.5)
        self.layers = [[noise(*shape, scale=shape[1] ** -0.5) for shape in MATRICES] for _ in range(LAYERS)]
        self.caches = [noise(KV_TOKENS, 2, KV_HEADS, HEAD_WIDTH) for _ in range(LAYERS)]

    def step_s(self, step):
        inputs = self._inputs(step)
        assert self._logits(step, *inputs).isfinite().all()  # This also compiles, which a graph cannot.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            self._logits(step, *inputs).argmax(-1)
        return median_s(graph.replay)

    def _inputs(self, step):
        """Lays out the decoding requests first and then the prompt, in the batch and in the cache."""
        prompt = torch.arange(step.cached, step.cached + step.new)
        positions = torch.cat([torch.full((step.decoding,), step.context - 1), prompt])
        ends = torch.arange(1, step.decoding + 1) * step.context
        slots = torch.cat([ends - 1, step.decoding * step.context + prompt])
        angles = positions[:, None, None] * 500_000 ** -(torch.arange(0, HEAD_WIDTH, 2) / HEAD_WIDTH).repeat(
            2
        )
        last = torch.tensor([*range(step.decoding), *([len(slots) - 1] if step.new else [])])
        tokens = torch.randint(VOCABULARY, slots.shape)
        return [
            each.cuda() for each in (tokens, angles.cos().bfloat16(), angles.sin().bfloat16(), slots, last)
        ]

    def _logits(self, step, tokens, cos, sin, slots, last):
        update = self.embedding[tokens]
        stream = torch.zeros_like(update)
        for (qkv, output, gate_and_up, down), cache in zip(self.layers, self.caches, strict=True):
            stream, normed = add_and_norm(stream, update, self.gain)
            queries = rotate_and_store(linear(normed, qkv), cos, sin, cache, slots)
            stream, normed = add_and_norm(
                stream, linear(self._attend(step, queries, cache), output), self.gain
            )
            update = linear(gated(linear(normed, gate_and_up)), down)
        return linear(add_and_norm(stream[last], update[last], self.gain)[1], self.head)

    def _attend(self, step, queries, cache):
        parts, start = [], step.decoding * step.context
        if step.decoding:
            parts.append(
                attention(self.decode_kernel, queries[: step.decoding], cache[:start], step.decoding)
            )
        if step.new:
            prompt = cache[start : start + step.cached + step.new]
            parts.append(attention(self.prefill_kernel, queries[step.decoding :], prompt, 1))
        return torch.cat(parts) if len(parts) > 1 else parts[0]


def load_s(tokens=8192):
    """Times one copy from pinned host memory, for each token. Scattered blocks can only be slower."""
    on_card = noise(tokens * KV_BYTES_PER_TOKEN // 2)
    on_host = on_card.cpu().pin_memory()
    return median_s(lambda: on_card.copy_(on_host, non_blocking=True)) / tokens


def print_ceilings():
    """Prints the rates of a large product and a large copy, which a step cannot pass by much."""
    matrix, source, target = noise(8192, 8192), noise(2**30), noise(2**30)
    flop_per_s = 2 * 8192**3 / median_s(lambda: linear(matrix, matrix))
    bytes_per_s = 2 * source.nbytes / median_s(lambda: target.copy_(source))
    print(f"A product runs at {flop_per_s / 1e12:.0f} TFLOP/s, and a copy at {bytes_per_s / 1e12:.2f} TB/s.")


def fit(times_s):
    """Finds the costs with the least squared relative error, so that long steps do not drown short ones."""
    rows = torch.tensor([[term / s for term in step.terms()] for step, s in times_s.items()]).double()
    scales = rows.norm(dim=0)
    solution = torch.linalg.lstsq(rows / scales, torch.ones(len(rows), 1).double()).solution[:, 0] / scales
    return dict(zip(COSTS, solution.tolist(), strict=True))


def report(times_s, measured):
    defaults = vars(Hardware())
    errors = {
        name: {step: step.modelled_s(costs) / seconds - 1 for step, seconds in times_s.items()}
        for name, costs in (("default", defaults), ("fitted", measured))
    }
    print("decoding context   new cached       ms TFLOP/s  TB/s default  fitted")
    for step, seconds in times_s.items():
        rates = f"{step.flop() / seconds / 1e12:7.0f} {step.least_bytes() / seconds / 1e12:5.2f}"
        misses = (f"{each[step]:+7.1%}" for each in errors.values())
        print("{:8} {:7} {:5} {:6}".format(*step), f"{seconds * 1000:8.2f}", rates, *misses)
    for name, cost in measured.items():
        print(f"{name:12} default={defaults[name]:.2e} measured={cost:.2e} ratio={cost / defaults[name]:.2f}")
    for kind, steps in (("decode", DECODES), ("prefill", PREFILLS), ("mixed", MIXED)):
        worst = (f"{name}={max(map(each.get, steps), key=abs):+.1%}" for name, each in errors.items())
        print(f"Worst error, {kind}:", *worst)
    print(f"A prompt of 20,000 tokens takes {sum(times_s[step] for step in LONG_PROMPT):.3f} s.")
    print(f"A token's cost has doubled after {measured['prefill_s'] / measured['attention_s']:,.0f} tokens.")
    print("capq simulate", *(f"--hardware {name}={cost:.2e}" for name, cost in measured.items()))


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--decode-kernel", choices=KERNELS, default="cudnn")
    parser.add_argument("--prefill-kernel", choices=KERNELS, default="cudnn")
    args = parser.parse_args()
    torch._dynamo.config.recompile_limit = 64  # Each batch size gets its own kernels.
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    kernels = KERNELS[args.decode_kernel], KERNELS[args.prefill_kernel]
    for kernel in kernels:
        check(kernel)
    print_ceilings()
    loading = {"load_s": load_s()}
    model = Model(*kernels)
    times_s = {step: model.step_s(step) for step in dict.fromkeys(DECODES + PREFILLS + MIXED + LONG_PROMPT)}
    # The mixed steps stay out of the fit, so they test whether the costs add up.
    report(times_s, fit({step: times_s[step] for step in DECODES + PREFILLS}) | loading)


if __name__ == "__main__":
    main()
