"""Mock engines that compute a prompt on one server and the answer on another.

tests/real/test_handover.py and test_sglang.py run the real ones the same way.
"""

import asyncio
import itertools

from testbed.engines.base import Refusal
from testbed.engines.sglang import MockSglang
from testbed.engines.vllm import MockVllm
from testbed.waiting import eventually

NOBODY = "2.2.2.2"  # With this for its other side, SGLang pretends that a handover has taken place.

_numbers = itertools.count(1)


class MockNixl(MockVllm):
    """vLLM with the NixlConnector. `peers` is shared by the servers that can reach each other.

    `kept` has the prompts whose blocks wait to be fetched. Their lease never ends here, so a leak shows.
    """

    def __init__(self, peers, **settings):
        super().__init__(**settings)
        self._peers = peers
        peers[self.url] = self

    def _boot(self):
        super()._boot()
        self.kept = {}
        self.fetched_tokens = 0

    async def stop(self):
        await super().stop()
        self.kept = {}

    async def _generate_for(self, job, request):
        transfer = _transfer_of(job)
        try:
            answer = await super()._generate_for(job, request)
        finally:
            # Whether it has fetched the prompt, rejected the request or lost its client, it frees the blocks.
            self._take(transfer)
        if transfer.get("do_remote_decode") and not job.stream:
            self.kept[name := f"request-{next(_numbers)}"] = job.prompt
            answer["kv_transfer_params"] = {
                "do_remote_prefill": True,
                "do_remote_decode": False,
                "remote_engine_id": self.url,
                "remote_request_id": name,
                "remote_block_ids": [[1]],
            }
        return answer

    def _check(self, job, api):
        super()._check(job, api)
        if job.json.get("stream_options") and not job.stream:
            raise Refusal(400, "Stream options can only be defined when `stream=True`.")
        if job.json.get("min_tokens", 0) > (api.token_limit()[1] or self.context_tokens):
            raise Refusal(400, "min_tokens must be less than or equal to max_tokens.")

    async def _before_generating(self, job):
        if (transfer := _transfer_of(job)).get("do_remote_prefill") and self._take(transfer) != job.prompt:
            raise Refusal(500, "Internal server error", "InternalServerError", late=True)

    def _prefill(self, job, rank):
        """Its counters take what it has fetched for cached."""
        super()._prefill(job, rank)
        if _transfer_of(job).get("do_remote_prefill"):
            fetched = job.prompt_tokens - job.cached_tokens
            self.fetched_tokens += fetched
            job.cached_tokens += fetched

    def _series(self, rank):
        for name, value, labels in super()._series(rank):
            yield name, self.fetched_tokens if name.startswith("external_prefix_cache") else value, labels

    def _take(self, transfer):
        holder = self._peers.get(transfer.get("remote_engine_id"))
        return holder and holder.kept.pop(transfer["remote_request_id"], None)


class MockSplitSglang(MockSglang):
    """SGLang with --disaggregation-mode `mode`. `peers` is shared by the servers that can reach each other.

    Each side waits for the other without end, where the real one waits 300 s. `kept` has its rooms in use.
    """

    def __init__(self, peers, mode, **settings):
        super().__init__(**settings)
        self.mode, self.bootstrap_port = mode, 9000 + next(_numbers)
        self.kept, self.rooms_seen = {}, []
        self._computed = set()
        self._peers = peers
        peers[self.bootstrap_port] = self

    def _server_info(self, job):
        own = {"disaggregation_mode": self.mode, "disaggregation_bootstrap_port": self.bootstrap_port}
        return super()._server_info(job) | own

    def _check(self, job, api):
        super()._check(job, api)
        if job.choices > 1:
            raise Refusal(400, "Parallel sampling (n > 1) is not supported under PD disaggregation.")
        if job.json.get("bootstrap_room") is None:
            raise Refusal(400, "Invalid request: Disaggregated request received without bootstrap room id.")

    async def _generate_for(self, job, request):
        if job.json.get("bootstrap_host") == NOBODY:
            return await super()._generate_for(job, request)
        room = job.json.get("bootstrap_room")
        self.rooms_seen.append(room)
        self.kept[room] = job
        try:
            answer = await super()._generate_for(job, request)
            self._computed.add(room)
            return answer
        finally:
            del self.kept[room]

    async def _before_generating(self, job):
        if job.json["bootstrap_host"] == NOBODY:
            return
        room, prefiller = job.json["bootstrap_room"], self._peers[job.json["bootstrap_port"]]
        if self.mode == "decode":
            await eventually(lambda: room in prefiller._computed, timeout=float("inf"))
            return
        job.answer_tokens, job.finish_reason = 1, "length"
        while not any(room in each.kept for each in self._peers.values() if each.mode == "decode"):
            await asyncio.sleep(0.005)


def _transfer_of(job):
    return (job.json.get("kv_transfer_params") if isinstance(job.json, dict) else None) or {}
