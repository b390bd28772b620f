"""An answer as a client sees it arrive, over either version of HTTP."""

import json

from testbed.waiting import Changes


class Answer:
    """Fills in as bytes arrive. `await answer` waits for a clean end, and returns the answer."""

    def __init__(self, connection, stream_id=None):
        self.connection = connection
        self.stream_id = stream_id
        self.interim = []
        self.status = None
        self.header_list = []
        self.body = bytearray()
        self.finished = False
        self.cut = False
        self.reset_code = None
        self.changes = Changes()

    def __repr__(self):
        state = "finished" if self.finished else "cut" if self.cut else "open"
        return f"<Answer {self.status} {state} {bytes(self.body[:300])!r}>"

    def __await__(self):
        return self._whole().__await__()

    @property
    def headers(self):
        return dict(self.header_list)

    @property
    def text(self):
        return self.body.decode()

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def events(self):
        """The JSON in each whole server-sent event so far."""
        lines = self.text.rpartition("\n\n")[0].splitlines()
        return [json.loads(line[5:]) for line in lines if line.startswith(("data: {", "data:{"))]

    @property
    def is_whole_chat_stream(self):
        return self.finished and self.status == 200 and self.body.endswith(b"data: [DONE]\n\n")

    @property
    def error(self):
        return self.json["error"]["message"]

    @property
    def replica(self):
        return self.headers["x-capq-replica"]

    async def until_head(self):
        return await self._until(lambda: self.status, "a head")

    async def until_body_has(self, data):
        return await self._until(lambda: data in self.body, f"{data[:80]!r} in the body")

    async def until_over(self):
        """Waits for the end, clean or not."""
        await self.changes.until(lambda: self.finished or self.cut, "the answer to end")
        return self

    def upload(self, data, *, end=True):
        """Sends more of a request that began with `end=False`."""
        self.connection.upload(self, data, end)

    def leave(self, how="fin"):
        """Gives up: by `fin`, by `rst`, or by `h2-reset`, which leaves the connection open."""
        if how == "h2-reset":
            self.connection.reset_stream(self)
        else:
            self.connection.close(rst=how == "rst")

    async def _whole(self):
        return await self._until(lambda: self.finished, "the end of the answer")

    async def _until(self, condition, what):
        __tracebackhide__ = True
        await self.changes.until(lambda: condition() or self.finished or self.cut, what)
        assert condition(), f"waited for {what}, but got {self!r}"
        return self
