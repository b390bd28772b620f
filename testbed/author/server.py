"""The routes of the toy model server."""

import itertools
from random import Random

from msgspec import DecodeError, json

from testbed.author import templates, tokenizer
from testbed.author.model import context_of
from testbed.author.orders import (
    CHAT,
    COMPLETIONS,
    LLAMA_CPP,
    MESSAGES,
    OLLAMA,
    OLLAMA_CHAT,
    OLLAMA_GENERATE,
    RESPONSES,
    SGLANG,
    VLLM,
    prompt_of,
    read_order,
)
from testbed.author.runs import Habits, Run
from testbed.author.writers import WRITERS, calls_of

CONTEXT_TOKENS = 4096


class Reply:
    """An answer that is one JSON document."""

    content_type = "application/json"
    is_stream = False
    order = None  # Only a generation has one.

    def __init__(self, status, document):
        self.status, self.document = status, document

    def frames(self):
        return [json.encode(self.document)]


class Generation(Reply):
    """An answer that the model has written. `steps` has its run before the first token, and after each."""

    def __init__(self, new_writer, steps):
        self.order, self.steps, self._new_writer = steps[0].order, steps, new_writer
        self.is_stream = self.order.is_stream
        writer = new_writer(steps[-1])
        self.content_type = writer.content_type if self.is_stream else Reply.content_type
        has_document = not self.is_stream or self.order.route == RESPONSES  # A response may be stored.
        super().__init__(200, writer.whole() if has_document else None)

    def frames(self):
        """Gives a stream's events, or else the one document."""
        return self._stream(self.steps, "closing") if self.is_stream else super().frames()

    def failed_frames(self, tokens):
        """Gives a stream that has an error event after so many tokens."""
        return self._stream(self.steps[:-1][: tokens + 1], "failing")

    def aborted_frames(self, tokens):
        """Gives what an abort after so many tokens leaves, or None if that would be an error's status."""
        steps = self.steps[:-1][: tokens + 1]
        if self.is_stream:
            return self._stream(steps, "aborting")
        writer = self._new_writer(steps[-1])
        return [json.encode(writer.whole())] if writer.can_abort_whole else None

    def _stream(self, steps, ending):
        writer = self._new_writer(steps[0])
        frames = writer.opening()
        for run in steps[1:]:
            frames += writer.step(run)
        return frames + getattr(writer, ending)()


class Author:
    """One server. Those with the same engine, model and habits write the same answers.

    `name` goes into its ids, and seeds its sampling. With `stores`, it keeps responses. With `any_model`, it
    answers for every name, as llama.cpp always does. `default_penalty` shows only in SGLang's logprobs.
    With `is_chat_only`, it lacks Messages and Responses. The other options are those of `Habits`.
    """

    def __init__(
        self,
        engine=VLLM,
        *,
        name="a",
        model="toy",
        template=templates.EXACT,
        stores=False,
        any_model=False,
        is_chat_only=False,
        default_penalty=1,
        **habits,
    ):
        self.engine, self.name, self.model, self.template = engine, name, model, template
        self.habits = Habits(**habits)
        self.stores, self.stored = stores, {}
        self._any_model = any_model or engine == LLAMA_CPP
        self._lacking = (MESSAGES, RESPONSES) if is_chat_only else ()
        self._default_penalty = default_penalty
        self._random = Random(name)
        self._numbers = itertools.count(1)
        self._helpers = {
            VLLM: {"/tokenize": self._tokenize, "/detokenize": self._detokenize},
            SGLANG: {"/tokenize": self._tokenize, "/detokenize": self._detokenize},
            LLAMA_CPP: {
                "/tokenize": lambda request: {"tokens": tokenizer.encode(request.get("content", ""))},
                "/detokenize": lambda request: {"content": tokenizer.decode(request["tokens"])},
                "/apply-template": lambda request: {"prompt": self._prompt(CHAT, request)},
            },
            OLLAMA: {},
        }[engine]

    def reply(self, method, path, body):
        if method != "POST":
            return self._stored(method, path)
        is_native = path in (OLLAMA_CHAT, OLLAMA_GENERATE)
        is_lacking = path in self._lacking or (is_native and self.engine != OLLAMA)
        if is_lacking or not (path in self._helpers or path in WRITERS):
            return _error(404, "Not Found")
        try:
            request = json.decode(body)
            if not self.serves(request.get("model")):
                return _error(404, f"The model `{request['model']}` does not exist.")
            if path in self._helpers:
                return Reply(200, self._helpers[path](request))
            if self.engine == SGLANG and request.get("logit_bias") and request.get("top_logprobs"):
                return Reply(200, self._forced(request))
            return self._generate(path, request)
        except (DecodeError, LookupError, TypeError, ValueError, AttributeError) as error:
            return _error(400, repr(error))

    def serves(self, model):
        return self._any_model or model in (None, self.model)

    def start(self, route, request):
        """Gives the run of a request, before its first token."""
        order = read_order(self.engine, self.template, route, request)
        return Run(order, self.habits, context_of(self.model, order.prompt))

    def runs_like(self, start, reasoning, text, calls):
        """Lists every finished run that can grow from `start`, and that shows just this."""

        def is_promising(run):
            return reasoning.startswith(run.reasoning) and text.startswith(run.text)

        return [
            run
            for run in start.search(is_promising)
            if run.finish
            and (run.reasoning, run.text, calls_of(run, self.engine)) == (reasoning, text, calls)
        ]

    def _generate(self, route, request):
        start, name = self.start(route, request), f"{self.name}{next(self._numbers)}"
        if request.get("stream_options") and not start.order.is_stream and self.engine == VLLM:
            raise ValueError("Stream options can only be defined when `stream=True`.")
        steps = [start, *start.steps(self._random)]
        reply = Generation(lambda run: WRITERS[route](self.engine, self.model, name, run), steps)
        if route == RESPONSES and self.stores and request.get("store") is not False:
            self.stored[reply.document["id"]] = reply.document
        return reply

    def _forced(self, request):
        """Gives the logprobs of a token that a bias forces. The penalty takes a share of its logit."""
        logit = 40 / request.get("repetition_penalty", self._default_penalty)
        step = {"top_logprobs": [{"logprob": 0.0}, {"logprob": -logit - max(request["logit_bias"].values())}]}
        return {"choices": [{"logprobs": {"content": [step] * request["max_tokens"]}}]}

    def _stored(self, method, path):
        name = path.removeprefix(RESPONSES + "/")
        if name not in self.stored:
            return _error(404, f"Response with id '{name}' not found.")
        return Reply(200, self.stored.pop(name) if method == "DELETE" else self.stored[name])

    def _prompt(self, route, request):
        return prompt_of(self.engine, self.template, route, request)

    def _tokenize(self, request):
        tokens = tokenizer.encode(self._prompt(CHAT if "messages" in request else COMPLETIONS, request))
        return {"count": len(tokens), "max_model_len": CONTEXT_TOKENS, "tokens": tokens}

    def _detokenize(self, request):
        return {"prompt" if self.engine == VLLM else "text": tokenizer.decode(request["tokens"])}


def _error(status, message):
    return Reply(status, {"error": {"message": message, "type": "invalid_request_error", "code": status}})
