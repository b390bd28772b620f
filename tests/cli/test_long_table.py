import pytest
from rich.console import Console

from capq.cli import long_table, status_view
from capq.v1 import broker_pb2 as pb


def shown(status, width):
    console = Console(width=width, markup=False, highlight=False)
    with console.capture() as capture:
        console.print(status_view.full(status, width))
    return capture.get()


@pytest.mark.parametrize("width", [50, 200])
def test_many_rows_look_as_rich_would_lay_them_out(width, monkeypatch):
    monkeypatch.setattr(long_table, "MANY_ROWS", 12)
    replicas = [
        pb.ReplicaStatus(url=f"http://gpu-{n}:8000", engine="vllm", state=1, capacity=12, in_flight=n)
        for n in range(12)
    ]
    tenants = [pb.TenantStatus(name=f"团队-{n}", weight=n) for n in range(12)]
    status = pb.GetStatusResponse(pools=[pb.PoolStatus(name="chat", replicas=replicas)], tenants=tenants)
    ours = shown(status, width)
    monkeypatch.setattr(long_table, "MANY_ROWS", 13)
    assert ours == shown(status, width)
