import json

import pytest


@pytest.fixture(scope="module")
def places(tmp_path_factory):
    """A folder, and a trace of each kind, with just enough rows for the parts that the benchmarks take."""
    folder, sizes = tmp_path_factory.mktemp("traces"), {"input_length": 1100, "output_length": 20}
    traces = {
        "chats": [{"timestamp": 300 * n, **sizes, "hash_ids": [n % 3, 3 + n % 5]} for n in range(4010)],
        "agents": [{"turns": [{"think_s": 1, **sizes, "keep": 0, "add": [n, n + 1]}]} for n in range(160)],
    }
    for name, rows in traces.items():
        (folder / name).write_text("\n".join(map(json.dumps, rows)))
    return {"folder": folder} | {name: folder / name for name in traces}
