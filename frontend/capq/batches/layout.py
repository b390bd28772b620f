"""What the store holds, and under which keys. OWNER is a hash of the tenant's name.

| Key                        | Holds                                                 | Written         |
|----------------------------|-------------------------------------------------------|-----------------|
| `mark`                     | Random digits, which each id from this store has      | once            |
| `files/OWNER/ID`           | `File`                                                | after its parts |
| `contents/OWNER/ID/N`      | The parts of a file                                   | once            |
| `batches/OWNER/ID`         | `Batch`                                               | once            |
| `ends/OWNER/ID`            | The last `Progress`. Whoever creates it has decided   | once            |
| `open/OWNER/ID/...`        | What `claims.py` describes, until the batch has ended | each second     |
| `work/OWNER/ID/lines/N`    | The parts of the checked copy of the input            | once            |
| `work/OWNER/ID/plan`       | `Plan`                                                | after that copy |
| `work/OWNER/ID/results/...`| Lists of `Result`                                     | once each       |

Records are in MessagePack. Workers of several versions may share a store, so a new field needs a default.
"""

from __future__ import annotations

import re
import secrets
from hashlib import sha256
from time import time

import msgspec
from msgspec import Struct, field

FILE, BATCH = "file-capq", "batch_capq"
ENDED = ("completed", "failed", "expired", "cancelled")
KEPT_S = 30 * 86400  # A file that has no time of its own, and the record of a batch.

_ID = re.compile(f"({FILE}|{BATCH})([0-9a-f]{{14}})([0-9a-f]{{8}})[0-9a-f]{{16}}")

pack = msgspec.msgpack.encode


class File(Struct):
    id: str
    size: int
    filename: str
    purpose: str
    created_at: int
    expires_at: int


class Batch(Struct):
    """What its client has asked for."""

    id: str
    tenant: str
    key_id: str
    prefix: str  # What its client's path had before `/v1`.
    endpoint: str
    input_file_id: str
    completion_window: str
    created_at: int
    expires_at: int
    output_kept_s: int
    metadata: dict[str, str] | None

    @property
    def path(self) -> str:
        return path_of(self.tenant, self.id)


class Problem(Struct):
    """Why a batch has failed as a whole, or what holds up one that is open."""

    code: str
    message: str
    line: int | None = None
    param: str | None = None


class Tokens(Struct, array_like=True):
    input: int = 0
    cached: int = 0
    output: int = 0
    reasoning: int = 0


class Result(Struct, array_like=True):
    index: int  # Among the input's requests.
    is_served: bool
    tokens: Tokens
    text: bytes  # Its line in the output file, or in the error file.


class Progress(Struct):
    status: str = "validating"
    reached_at: dict[str, int] = {}  # By status.
    model: str | None = None
    total: int = 0
    completed: int = 0
    failed: int = 0
    tokens: Tokens = field(default_factory=Tokens)
    problems: list[Problem] = []
    output_file: File | None = None
    error_file: File | None = None

    def enter(self, status: str) -> None:
        self.status = status
        self.reached_at.setdefault(status, int(time()))

    def count(self, result: Result) -> None:
        self.completed += result.is_served
        self.failed += not result.is_served
        self.tokens.input += result.tokens.input
        self.tokens.cached += result.tokens.cached
        self.tokens.output += result.tokens.output
        self.tokens.reasoning += result.tokens.reasoning


class Plan(Struct):
    """The requests of a valid input. In its copy, each is its `custom_id` in JSON, a newline and its body."""

    custom_ids: list[str]
    offsets: list[int]  # Where each starts in the copy, and where the last ends.
    order: list[int]
    model: str | None  # If all have the same.


def owner_of(tenant: str) -> str:
    return sha256(tenant.encode()).hexdigest()[:32]


def path_of(tenant: str, name: str) -> str:
    """Gives `OWNER/ID`."""
    assert _ID.fullmatch(name)
    return f"{owner_of(tenant)}/{name}"


def new_id(kind: str, mark: str) -> str:
    """Makes an id that sorts by its time."""
    return f"{kind}{int(time() * 1e6):014x}{mark}{secrets.token_hex(8)}"


def mark_of(name: str) -> str:
    """Gives the mark of the store that an id is from, or nothing if it is no id of capq's."""
    return match[3] if (match := _ID.fullmatch(name)) else ""


def age_s(name: str) -> float:
    return time() - int(match[2], 16) / 1e6 if (match := _ID.fullmatch(name)) else 0.0
