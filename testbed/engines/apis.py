"""How an answer looks on the wire in each API. An engine subclasses these where it has its own way."""

import itertools
import time
import uuid

from testbed.canned import DONE, event, typed
from testbed.engines.scheduler import text_of


class Api:
    """One answer. A stream is `opening`, `step` for each token, and `closing`: each gives its frames."""

    content_type = "text/event-stream"
    prompt_field = "messages"
    limit_fields = ("max_tokens",)
    id_prefix = "chatcmpl-"
    has_choices = False

    def __init__(self, job, reports_cache):
        self.job = job
        self.reports_cache = reports_cache
        self.id = self.id_prefix + uuid.uuid4().hex[:16]
        self.created = int(time.time())
        self.tokens = 0  # of the first choice, as far as a stream has told them

    def token_limit(self):
        """The name and value of the request's limit on its answer."""
        given = [(name, self.job.json[name]) for name in self.limit_fields if self.job.json.get(name)]
        return given[0] if given else (None, None)

    def opening(self):
        """The frames that can be sent while the request still waits for a slot."""
        return []

    def step(self, step):
        raise NotImplementedError

    def closing(self):
        return []

    def failure(self, error):
        """The frames that end a stream with an error, once it has its 200."""
        return [event(error)]

    def whole(self):
        raise NotImplementedError

    @property
    def text(self):
        return text_of(self.job.generated[0])

    @property
    def output_tokens(self):
        return sum(self.job.generated)


class Completions(Api):
    prompt_field = "prompt"
    id_prefix = "cmpl-"
    has_choices = True
    whole_object = chunk_object = "text_completion"

    def step(self, step):
        return self.step_frames(step)

    def step_frames(self, step):
        frames = [self.chunk(step.index, step.text)] if step.text else []
        if step.finish_reason:
            frames.append(self.last_chunk(step))
        return frames

    def closing(self):
        return [self.usage_chunk(), DONE] if self.wants_usage else [DONE]

    def failure(self, error):
        return [event(error), DONE]

    def whole(self):
        choices = [
            {"index": index, **self.content(text_of(tokens)), "finish_reason": self.job.finish_reason}
            for index, tokens in enumerate(self.job.generated)
        ]
        return self.envelope(self.whole_object, choices, usage=self.usage())

    @property
    def wants_usage(self):
        return bool((self.job.json.get("stream_options") or {}).get("include_usage"))

    def usage(self):
        prompt, output = self.job.prompt_tokens, self.output_tokens
        usage = {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}
        if self.reports_cache:
            usage["prompt_tokens_details"] = {"cached_tokens": self.job.cached_tokens}
        return usage

    def content(self, text):
        return {"text": text}

    def delta(self, text):
        return {"text": text}

    def chunk(self, index, text, finish_reason=None, **more):
        return self.choice_chunk(index, self.delta(text), finish_reason, **more)

    def choice_chunk(self, index, delta, finish_reason=None, **more):
        choice = {"index": index, **delta, "finish_reason": finish_reason}
        return event(self.envelope(self.chunk_object, [choice], **more))

    def last_chunk(self, step):
        return self.chunk(step.index, "", step.finish_reason)

    def usage_chunk(self, **more):
        return event(self.envelope(self.chunk_object, [], usage=self.usage(), **more))

    def envelope(self, kind, choices, **more):
        head = {"id": self.id, "object": kind, "created": self.created, "model": self.job.model}
        return head | {"choices": choices} | more


class Chat(Completions):
    prompt_field = "messages"
    limit_fields = ("max_completion_tokens", "max_tokens")
    id_prefix = "chatcmpl-"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"
    role_delta = (("role", "assistant"), ("content", ""))

    def __init__(self, job, reports_cache):
        super().__init__(job, reports_cache)
        self._begun = set()

    def step(self, step):
        is_first = self.role_delta and step.index not in self._begun
        self._begun.add(step.index)
        role = [self.choice_chunk(step.index, {"delta": dict(self.role_delta)})] if is_first else []
        return role + self.step_frames(step)

    def content(self, text):
        return {"message": {"role": "assistant", "content": text}}

    def delta(self, text):
        return {"delta": {"content": text}}


class Messages(Api):
    def step(self, step):
        frames = []
        if not self.tokens:
            frames.append(typed("message_start", message=self.message([], None, 0)))
        if step.text:
            if not self.tokens:
                frames.append(typed("content_block_start", index=0, content_block=_text_block("")))
            delta = {"type": "text_delta", "text": step.text}
            frames.append(typed("content_block_delta", index=0, delta=delta))
            self.tokens += 1
        return frames

    def closing(self):
        return [
            *([typed("content_block_stop", index=0)] if self.tokens else []),
            typed("message_delta", delta={"stop_reason": self.stop_reason}, usage=self.final_usage()),
            typed("message_stop"),
        ]

    def failure(self, error):
        return [event(error, "error")]

    def whole(self):
        return self.message([_text_block(self.text)], self.stop_reason, self.output_tokens)

    @property
    def stop_reason(self):
        """An aborted answer looks like a finished one."""
        return "max_tokens" if self.job.finish_reason == "length" else "end_turn"

    def usage(self, output_tokens):
        usage = {"input_tokens": self.job.prompt_tokens, "output_tokens": output_tokens}
        if self.reports_cache:
            usage["input_tokens"] -= self.job.cached_tokens
            usage["cache_read_input_tokens"] = self.job.cached_tokens
        return usage

    def final_usage(self):
        return self.usage(self.output_tokens)

    def message(self, content, stop_reason, output_tokens):
        head = {"id": self.id, "type": "message", "role": "assistant", "model": self.job.model}
        return head | {"content": content, "stop_reason": stop_reason, "usage": self.usage(output_tokens)}


class Responses(Api):
    prompt_field = "input"
    limit_fields = ("max_output_tokens",)
    id_prefix = "resp_"
    numbers_events = True

    def __init__(self, job, reports_cache):
        super().__init__(job, reports_cache)
        self._numbers = itertools.count()
        self._place = {"item_id": f"msg_{uuid.uuid4().hex[:16]}", "output_index": 0, "content_index": 0}

    def opening(self):
        begun = self.response("in_progress", output=[], usage=None)
        return [self.event(name, response=begun) for name in ("created", "in_progress")]

    def step(self, step):
        if not step.text:
            return []
        frames = []
        if not self.tokens:
            frames.append(self.event("output_item.added", output_index=0, item=self.item("in_progress", [])))
            frames.append(self.event("content_part.added", **self._place, part=_output_text("")))
        self.tokens += 1
        return [*frames, self.event("output_text.delta", **self._place, delta=step.text, logprobs=[])]

    def closing(self):
        frames, whole = [], self.whole()
        if self.tokens:
            frames.append(self.event("output_text.done", **self._place, text=self.text, logprobs=[]))
            frames.append(self.event("content_part.done", **self._place, part=_output_text(self.text)))
            frames.append(self.event("output_item.done", output_index=0, item=whole["output"][0]))
        return [*frames, self.event(self.last_event, response=whole)]

    def whole(self):
        usage = {
            "input_tokens": self.job.prompt_tokens,
            "input_tokens_details": {"cached_tokens": self.cached_tokens},
            "output_tokens": self.output_tokens,
            "total_tokens": self.job.prompt_tokens + self.output_tokens,
        }
        output = [self.item("completed", [_output_text(self.text)])] if self.text else []
        return self.response(self.status, output=output, usage=usage)

    @property
    def status(self):
        return "completed"

    @property
    def last_event(self):
        return "completed"

    @property
    def cached_tokens(self):
        return self.job.cached_tokens if self.reports_cache else 0

    def response(self, status, **more):
        head = {"id": self.id, "object": "response", "created_at": self.created, "model": self.job.model}
        if status == "incomplete":
            more["incomplete_details"] = {"reason": "max_output_tokens"}
        return head | {"status": status} | more

    def item(self, status, content):
        head = {"id": self._place["item_id"], "type": "message", "role": "assistant"}
        return head | {"status": status, "content": content}

    def event(self, name, **fields):
        if self.numbers_events:
            fields["sequence_number"] = next(self._numbers)
        return typed(f"response.{name}", **fields)


def _text_block(text):
    return {"type": "text", "text": text}


def _output_text(text):
    return {"type": "output_text", "text": text, "annotations": []}
