"""Names that reach the broker only as hashes: session ids and response ids."""

from __future__ import annotations

from xxhash import xxh3_64_intdigest


def key_of(name: str | bytes) -> int:
    """Hashes a name, alike in every process. 0 stands for no name."""
    data = name.encode("utf-8", "surrogatepass") if isinstance(name, str) else name
    return (xxh3_64_intdigest(data) or 1) if data else 0
