"""How each benchmark is run: its arguments, and a pattern for the last figures that it prints."""

from scripts.cache import VLLM_MODEL
from testbed.outside.programs import require, require_folder, require_model

IN_VIRTUAL_TIME = {
    "inspection": ("", r"Explain +\d"),
    "routing.batch_order": ("", r"4 replicas.* \d+ s ordered"),
    "routing.devices": ("--seconds 60", r"reasoning .*\d GPUs, p99 \d"),
    "routing.fit": ("{chats} {agents} --only {constant}", r" \d\.\d{3}\n"),
    "routing.flood": ("{agents} --plot {folder}/flood.svg", r"dynamo +\d"),
    "routing.most_load": ("{chats} {agents} --routers capq", r"agents_with_host_memory=\d"),
    "routing.overflow": ("{chats} {agents} --only chat agents-host --runs", r"95% on target: +requests +\d"),
    "routing.simulated": ("{chats} {agents} --rule sglang", r"geometric mean +\d"),
    "routing.spare": ("{chats} {agents} --priority batch", r"\d% of the idle work"),
}
OF_COST = {
    "batches": ("--lines 10", r"Longest stall of .* \d+ ms"),
    "cost.features": ("", r"capq with all +\d+ µs"),
    "cost.overhead": ("capq --rounds 1 --plot {folder}/cost.svg", r"\| Memory \| \d"),
    "cost.scale": ("", r"10 streams .*\d KB each"),
    "interfaces": ("", r"Dashboard.* \d"),
    "limits": ("head nesting", r"head +\d+ ms +\d+ MiB +431.*\nnesting .* 400"),
    "routing.over_http": ("{chats} chat capq --replicas 2", r"capq .*=\d"),
    "routing.slot_use": ("--seconds 0.3", r"slots busy: \d"),
}
OF_FLEETS = {
    "broker_scale": ("", r"had its answer after \d"),
    "resilience.distance": ("", r"1 ms .*\d%"),
    "resilience.outages": ("--rounds 1", r"in use again after \d"),
    "resilience.overload": ("--seconds 1", r"\d% of the peak"),
    "resilience.soak": ("--minutes 0.03", r"restart it had at most \d"),
    "routing.llama_cpp": (
        "capq --replicas 1 --people 1 --chats 1 --turns 1 --words 4",
        r"computed_tokens=\d",
    ),
    "store": ("--tenants 2 --models 1 --keys 10", r"A new key.* bytes of keys"),
}
ON_A_MOCK_VLLM = {
    "resilience.templates": ("{folder}", r"deepseek_v32 \| proved"),
    "routing.bursts": ("--people 2 --seconds 0.2", r"\d without \(\d"),
    "routing.real_vllm": ("capq --people 1 --seconds 0.5 --think 0.05", r"cache_hits=\d"),
}
# These need root, a core to themselves or Ray, so each is run by the file that is named.
APART = {
    "cost.instructions": "real/test_benchmarks.py",
    "ray_serve": "ray/test_benchmark.py",
    "resilience.failover": "benchmarks/test_of_failover.py",
    "resilience.resuming": "real/test_benchmarks.py",
}
# Servers that the benchmarks above start.
PARTS = {"cost.replica", "routing.fleet"}
PROGRAMS = {
    "cost.features": ["h2load"],
    "cost.overhead": ["wrk"],
    "cost.scale": ["wrk", "curl"],
    "routing.llama_cpp": ["llama-server"],
}


def require_programs_of(name):
    for program in PROGRAMS.get(name, ()):
        require(program)
    if name == "routing.llama_cpp":
        require_model()
    if name == "resilience.templates":
        require_folder(VLLM_MODEL)  # It copies the model's tokenizer.
