"""Where this worker's recent prompts and stored responses went.

It serves twice: for affinity while the broker is away, and to tell a new broker what the old one knew.
"""

from __future__ import annotations

from collections import OrderedDict, deque
from typing import Final

from capq.protocol.messages import HASH_BYTES, Acquire, Pin, Recall

MAX_PROMPTS: Final = 2048
MAX_PINS: Final = 50_000
TAIL_BLOCKS: Final = 3  # a prompt's last block or two may be missing from the next turn


class History:
    def __init__(self) -> None:
        self.pins: OrderedDict[int, Pin] = OrderedDict()
        self._prompts: deque[Recall] = deque(maxlen=MAX_PROMPTS)
        self._untold_prompts: deque[Recall] = deque()
        self._untold_pins: list[Pin] = []
        self._tails: dict[bytes, str] | None = None  # built only when needed, to keep it off the data path

    def add_prompt(self, acquire: Acquire, replica: str, rank: int) -> None:
        recall = Recall(acquire, replica, rank)
        self._prompts.append(recall)
        if self._tails is not None:
            self._tails.update(_tail(recall))
            if len(self._tails) > 2 * TAIL_BLOCKS * MAX_PROMPTS:
                self._tails = None

    def add_pin(self, pin: Pin) -> None:
        self.pins.setdefault(pin.key, pin)
        if len(self.pins) > MAX_PINS:
            self.pins.popitem(last=False)

    def home_of(self, acquire: Acquire) -> str | None:
        """The replica of the longest remembered prompt that this one continues."""
        if self._tails is None:
            self._tails = {block: url for recall in self._prompts for block, url in _tail(recall).items()}
        hashes = acquire.block_hashes
        blocks = (hashes[end - HASH_BYTES : end] for end in range(len(hashes), 0, -HASH_BYTES))
        return next((self._tails[block] for block in blocks if block in self._tails), None)

    def retell_prompts(self) -> None:
        self._untold_prompts = self._prompts.copy()

    def retell_pins(self) -> None:
        self._untold_pins = list(self.pins.values())

    def tell(self, count: int) -> list[Recall | Pin]:
        """Takes the next to tell the broker: the newest pins, and prompts in the order a cache saw them."""
        pins, prompts = self._untold_pins, self._untold_prompts
        pin_count = min(len(pins), max((count + 1) // 2, count - len(prompts)))
        prompt_count = min(len(prompts), count - pin_count)
        return [
            *(pins.pop() for _ in range(pin_count)),
            *(prompts.popleft() for _ in range(prompt_count)),
        ]


def _tail(recall: Recall) -> dict[bytes, str]:
    hashes = recall.acquire.block_hashes[-TAIL_BLOCKS * HASH_BYTES :]
    return {hashes[start : start + HASH_BYTES]: recall.replica for start in range(0, len(hashes), HASH_BYTES)}
