"""Chat users who hold streamed conversations of several turns, against any OpenAI-compatible server.

    locust -f benchmarks/locustfile.py --host http://127.0.0.1:7770 --headless --users 50 --run-time 1m

The rows to read are the times to first token. A later turn sends the whole conversation again, so it starts
fast only on the replica that has the earlier turns in its cache.
"""

import json
import random
import string
import time
from collections.abc import Iterator

import requests
from locust import User, events, task

SYSTEM = {"role": "system", "content": "You are a careful assistant. Answer questions about the document."}
QUESTION_WORDS = 12
TIMEOUT_S = 600


@events.init_command_line_parser.add_listener
def add_options(parser):
    parser.add_argument("--model", default="", help="Default: the first that /v1/models lists")
    parser.add_argument("--api-key", default="", is_secret=True, help="Sent as a bearer token")
    parser.add_argument("--turns", type=int, default=5, help="In each conversation")
    parser.add_argument("--document-words", type=int, default=300, help="The length of the first message")
    parser.add_argument("--max-tokens", type=int, default=64, help="For each answer")
    parser.add_argument("--think-time", type=float, default=1.0, help="Mean seconds between turns")


# Not an HttpUser: its timing of a streamed request stops at the headers, which may precede the first token.
class ChatUser(User):
    host = "http://127.0.0.1:7770"

    def on_start(self):
        self.options = self.environment.parsed_options
        self.api = f"{self.host.rstrip('/')}/v1"
        self.http = requests.Session()
        self.http.trust_env = False  # Looking up proxies costs more than the request does.
        if self.options.api_key:
            self.http.headers["Authorization"] = f"Bearer {self.options.api_key}"
        self.model = self.options.model
        self.history = []

    def on_stop(self):
        self.http.close()

    def wait_time(self):
        return random.uniform(0, 2 * self.options.think_time)

    @task
    def take_turn(self):
        turn = "later turns" if self.history else "first turn"
        question = random_text(QUESTION_WORDS if self.history else self.options.document_words)
        self.history.append({"role": "user", "content": question})

        started, pieces = time.perf_counter(), []
        try:
            for piece in self.stream_answer():
                if not pieces:
                    self.report("first token", turn, started)
                pieces.append(piece)
        except (requests.RequestException, ValueError) as error:
            self.report("whole answer", turn, started, error=error)
            self.history.clear()
            return

        answer = "".join(pieces)
        self.report("whole answer", turn, started, length=len(answer))
        self.history.append({"role": "assistant", "content": answer})
        if len(self.history) >= 2 * self.options.turns:
            self.history.clear()

    def stream_answer(self) -> Iterator[str]:
        self.model = self.model or self.first_listed_model()
        body = {
            "model": self.model,
            "messages": [SYSTEM, *self.history],
            "max_tokens": self.options.max_tokens,
            "stream": True,
        }
        url = f"{self.api}/chat/completions"
        with self.http.post(url, json=body, stream=True, timeout=TIMEOUT_S) as response:
            response.raise_for_status()
            yield from text_pieces(response)

    def first_listed_model(self) -> str:
        response = self.http.get(f"{self.api}/models", timeout=TIMEOUT_S)
        response.raise_for_status()
        if not (models := response.json()["data"]):
            raise ValueError("the server lists no model; name one with --model")
        return models[0]["id"]

    def report(self, what: str, turn: str, started: float, length: int = 0, error: Exception | None = None):
        self.environment.events.request.fire(
            request_type="chat",
            name=f"{what}, {turn}",
            response_time=1000 * (time.perf_counter() - started),
            response_length=length,
            exception=error,
        )


def text_pieces(response: requests.Response) -> Iterator[str]:
    """The text of each event as it arrives. The body is read to its end, so the connection can be reused."""
    finished = False
    for line in response.iter_lines(chunk_size=None):
        field, _, value = line.partition(b":")
        if field != b"data":
            continue
        if value.strip() == b"[DONE]":
            finished = True
            continue
        event = json.loads(value)
        if "error" in event:
            raise ValueError(f"the stream carried an error: {event['error']}")
        for choice in event.get("choices", ()):
            if text := choice["delta"].get("content"):
                yield text
    if not finished:
        raise ValueError("the stream ended before [DONE]")


def random_text(words: int) -> str:
    """Text that no other conversation starts with, so that only true reuse hits a cache."""
    return " ".join("".join(random.choices(string.ascii_lowercase, k=5)) for _ in range(words))
