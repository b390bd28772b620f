"""Writes a run in each API, as each engine does. vLLM and llama.cpp were seen, and the others read."""

import json

from msgspec.json import encode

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
)

CREATED = 1_800_000_000
DONE = b"data: [DONE]\n\n"
CRASH = "EngineCore encountered an issue. See stack trace (above) for the root cause."


def calls_of(run, engine):
    """Gives the run's tool calls as (name, arguments). Only a stream of deltas can show half a call."""
    is_shown = run.has_whole_call or (run.tool and run.order.is_stream and engine != OLLAMA)
    return [(run.tool, run.arguments)] if is_shown else []


def _data(document):
    return b"data: %b\n\n" % encode(document)


def _named(document):
    return b"event: %b\ndata: %b\n\n" % (document["type"].encode(), encode(document))


class Writer:
    """Writes one answer. A stream is `opening`, `step` for each token, and one of the three endings."""

    content_type = "text/event-stream"

    def __init__(self, engine, model, name, run):
        """`name` makes its ids differ from those of every other answer."""
        self.engine, self.model, self.name, self.run = engine, model, name, run

    def opening(self):
        return []

    def step(self, run):
        old, self.run = self.run, run
        frames = []
        if reasoning := run.reasoning[len(old.reasoning) :]:
            frames += self._reasoning(reasoning)
        if text := run.text[len(old.text) :]:
            frames += self._text(text)
        had = calls_of(old, self.engine)
        for tool, arguments in calls_of(run, self.engine):
            frames += [] if had else self._call(tool)
            if arguments := arguments[len(had[0][1]) if had else 0 :]:
                frames += self._arguments(arguments)
        return frames

    def closing(self):
        raise NotImplementedError

    def failing(self):
        """Ends the stream in an error event."""
        raise NotImplementedError

    def aborting(self):
        """Ends it as the engine does when it aborts the request. Where that has no disguise, it fails."""
        return self.failing()

    def whole(self):
        """Gives the answer that is not streamed. If its run has not finished, it was aborted."""
        raise NotImplementedError

    @property
    def can_abort_whole(self):
        return False

    @property
    def _calls(self):
        return calls_of(self.run, self.engine)


class CompletionWriter(Writer):
    whole_object = chunk_object = "text_completion"
    id_prefix = "cmpl-"
    _has_finished = False

    def step(self, run):
        choices = super().step(run)
        if run.finish and choices and self.engine == VLLM:  # Its last token comes with the finish.
            choices[-1] |= self._finish(run.finish)
            self._has_finished = True
        return list(map(self._chunk, choices))

    def closing(self, reason=None):
        last = self._content("") | self._finish(reason or self.run.finish)
        counts = {"usage": self._usage()} | self._timings()
        if self.engine == LLAMA_CPP and self.run.order.route == COMPLETIONS:
            return [self._chunk(last, **counts), DONE]
        if not self.run.order.wants_usage:
            return [DONE] if self._has_finished else [self._chunk(last, **self._timings()), DONE]
        usage = _data(self._envelope(self.chunk_object, []) | counts)
        return [usage, DONE] if self._has_finished else [self._chunk(last), usage, DONE]

    def failing(self):
        return [_data({"error": {"message": CRASH, "type": "InternalServerError", "code": 500}}), DONE]

    def aborting(self):
        if self.engine not in (VLLM, SGLANG):
            return self.failing()
        is_interrupted = self.engine == SGLANG and len(self.run.tokens) % 2
        return self.closing("server_interrupted" if is_interrupted else "abort")

    @property
    def can_abort_whole(self):
        return self.engine in (VLLM, SGLANG)

    def whole(self):
        choice = {"index": 0, **self._whole_content(), **self._finish(self.run.finish or "abort")}
        return self._envelope(self.whole_object, [choice]) | {"usage": self._usage()} | self._timings()

    def _text(self, text):
        return [self._content(text)]

    def _content(self, text):
        return {"text": text}

    def _whole_content(self):
        return {"text": self.run.text}

    def _finish(self, reason):
        field = {VLLM: "stop_reason", SGLANG: "matched_stop"}.get(self.engine)
        return {"finish_reason": reason} | ({field: self.run.stop_string} if field else {})

    def _usage(self):
        prompt, output = self.run.usage
        return {"prompt_tokens": prompt, "total_tokens": prompt + output, "completion_tokens": output}

    def _timings(self):
        prompt, output = self.run.usage
        timings = {"cache_n": 0, "prompt_n": prompt, "predicted_n": output}
        return {"timings": timings} if self.engine == LLAMA_CPP else {}

    def _chunk(self, choice, **more):
        choice = {"index": 0, "logprobs": None, "finish_reason": None} | choice
        return _data(self._envelope(self.chunk_object, [choice]) | more)

    def _envelope(self, kind, choices):
        head = {"id": self.id_prefix + self.name, "object": kind, "created": CREATED, "model": self.model}
        return head | {"choices": choices}


class ChatWriter(CompletionWriter):
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"
    id_prefix = "chatcmpl-"

    def opening(self):
        content = None if self.engine == LLAMA_CPP else ""
        return [self._chunk({"delta": {"role": "assistant", "content": content}})]

    @property
    def _reasoning_field(self):
        return "reasoning" if self.engine in (VLLM, OLLAMA) else "reasoning_content"

    def _reasoning(self, text):
        return [{"delta": {self._reasoning_field: text}}]

    def _content(self, text):
        return {"delta": {"content": text} if text or self.engine == VLLM else {}}

    def _call(self, tool):
        return [{"delta": {"tool_calls": [{"index": 0, **self._whole_call(tool, "")}]}}]

    def _arguments(self, text):
        return [{"delta": {"tool_calls": [{"index": 0, "function": {"arguments": text}}]}}]

    def _whole_call(self, tool, arguments):
        function = {"name": tool, "arguments": arguments}
        return {"id": f"call_{self.name}", "type": "function", "function": function}

    def _whole_content(self):
        message = {"role": "assistant", "content": self.run.text}
        message[self._reasoning_field] = self.run.reasoning or None
        return {"message": message | {"tool_calls": [self._whole_call(*each) for each in self._calls]}}


class MessagesWriter(Writer):
    _kind, _index, _deltas = None, -1, 0

    def opening(self):
        message = self._message([], None, {"input_tokens": self.run.usage[0], "output_tokens": 0})
        return [_named({"type": "message_start", "message": message})]

    def closing(self):
        delta = {"stop_reason": self._stop_reason, "stop_sequence": self.run.stop_string}
        usage = {"output_tokens": self.run.usage[1]} if self.engine in (LLAMA_CPP, SGLANG) else self._usage()
        last = [{"type": "message_delta", "delta": delta, "usage": usage}, {"type": "message_stop"}]
        return self._close() + list(map(_named, last))

    def failing(self):
        return [_named({"type": "error", "error": {"type": "internal_error", "message": CRASH}})]

    def aborting(self):
        """SGLang says `end_turn`. Where its counts would not give that away, this fails instead."""
        shows = self._deltas == len(self.run.tokens) and not self.run.order.stop_strings
        return self.closing() if self.engine == VLLM or (self.engine == SGLANG and shows) else self.failing()

    @property
    def can_abort_whole(self):
        return self.engine == VLLM

    def whole(self):
        run, blocks = self.run, []
        if run.reasoning:
            blocks.append({"type": "thinking", "thinking": run.reasoning, "signature": self.name})
        if run.text:
            blocks.append({"type": "text", "text": run.text})
        blocks += [self._use(tool, json.loads(arguments)) for tool, arguments in self._calls]
        message = self._message(blocks, self._stop_reason, self._usage()) | {"stop_sequence": run.stop_string}
        return {key: value for key, value in message.items() if value is not None}

    @property
    def _stop_reason(self):
        if self.run.stop_string and self.engine != LLAMA_CPP:
            return "stop_sequence"
        reasons = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
        return reasons.get(self.run.finish, "end_turn" if self.engine == SGLANG else None)

    def _reasoning(self, text):
        return self._open({"type": "thinking", "thinking": ""}) + self._delta("thinking", thinking=text)

    def _text(self, text):
        return self._open({"type": "text", "text": ""}) + self._delta("text", text=text)

    def _call(self, tool):
        return self._open(self._use(tool, {}))

    def _arguments(self, text):
        return self._delta("input_json", partial_json=text)

    def _open(self, block):
        if block["type"] == self._kind:
            return []
        closing = self._close()
        self._kind, self._index = block["type"], self._index + 1
        start = {"type": "content_block_start", "content_block": block, "index": self._index}
        return [*closing, _named(start)]

    def _close(self):
        signature = self._delta("signature", signature=self.name) if self._kind == "thinking" else []
        return [*signature, _named({"type": "content_block_stop", "index": self._index})] * bool(self._kind)

    def _delta(self, kind, **fields):
        self._deltas += 1
        delta = {"type": f"{kind}_delta", **fields}
        return [_named({"type": "content_block_delta", "delta": delta, "index": self._index})]

    def _use(self, tool, values):
        return {"type": "tool_use", "id": f"call_{self.name}", "name": tool, "input": values}

    def _usage(self):
        return dict(zip(("input_tokens", "output_tokens"), self.run.usage, strict=True))

    def _message(self, blocks, stop_reason, usage):
        head = {"id": f"msg_{self.name}", "type": "message", "role": "assistant", "model": self.model}
        return head | {"content": blocks, "stop_reason": stop_reason, "stop_sequence": None, "usage": usage}


class ResponsesWriter(Writer):
    """llama.cpp numbers neither its events nor its items, and does not say that it has reached a limit."""

    _kind, _index, _number = None, -1, -1

    def opening(self):
        response = {"id": f"resp_{self.name}", "object": "response", "status": "in_progress"}
        if self.engine != LLAMA_CPP:
            response = self._response("in_progress", [], None)
        return [self._event(kind, response=response) for kind in ("created", "in_progress")]

    def closing(self):
        response = self.whole()
        kind = response["status"] if self.engine == SGLANG else "completed"
        return [*self._close(), self._event(kind, response=response)]

    def failing(self):
        error = {"code": "server_error", "message": CRASH}
        if self.engine == SGLANG:
            return [self._event("failed", response=self._response("failed", [], None) | {"error": error})]
        return [b"event: error\n" + _data({"type": "error", "error": error})]

    def whole(self):
        run = self.run
        has = {"reasoning": run.reasoning, "message": run.text, "function_call": self._calls}
        prompt, output = run.usage
        usage = {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": 0},
            "output_tokens": output,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": prompt + output,
        }
        if self.engine == VLLM:
            usage["output_tokens_details"]["tool_output_tokens"] = 0
        status = "incomplete" if run.finish == "length" and self.engine != LLAMA_CPP else "completed"
        return self._response(status, [self._item(kind, is_done=True) for kind in has if has[kind]], usage)

    def _reasoning(self, text):
        return [*self._open("reasoning"), self._event("reasoning_text.delta", **self._place(), delta=text)]

    def _text(self, text):
        opening = self._open("message")
        return [*opening, self._event("output_text.delta", **self._place(), delta=text, logprobs=[])]

    def _call(self, tool):
        return self._open("function_call")

    def _arguments(self, text):
        return [self._event("function_call_arguments.delta", **self._place(), delta=text)]

    def _open(self, kind):
        if kind == self._kind:
            return []
        frames = self._close()
        self._kind, self._index = kind, self._index + 1
        item = self._item(kind, is_done=False)
        frames.append(self._event("output_item.added", output_index=self._index, item=item))
        if kind != "function_call":
            frames.append(self._event("content_part.added", **self._place(), part=self._part(kind, "")))
        return frames

    def _close(self):
        if not self._kind:
            return []
        item, place = self._item(self._kind, is_done=True), self._place()
        if self._kind == "function_call":
            call = {"name": item["name"], "arguments": item["arguments"]}
            frames = [self._event("function_call_arguments.done", **place, **call)]
        else:
            (part,) = item["content"]
            frames = [
                self._event(f"{part['type']}.done", **place, text=part["text"]),
                self._event("content_part.done", **place, part=part),
            ]
        return [*frames, self._event("output_item.done", output_index=self._index, item=item)]

    def _item(self, kind, *, is_done):
        run = self.run
        item = {"id": self._id(kind), "type": kind, "status": "completed" if is_done else "in_progress"}
        if kind == "function_call":
            arguments = run.arguments if is_done else ""
            return item | {"call_id": f"call_{self.name}", "name": run.tool, "arguments": arguments}
        text, more = (
            (run.text, {"role": "assistant"}) if kind == "message" else (run.reasoning, {"summary": []})
        )
        return item | more | {"content": [self._part(kind, text)] if is_done else []}

    def _part(self, kind, text):
        if kind == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": []}

    def _id(self, kind):
        return {"reasoning": "rs_", "message": "msg_", "function_call": "fc_"}[kind] + self.name

    def _place(self):
        place = {"item_id": self._id(self._kind), "output_index": self._index}
        return place if self._kind == "function_call" else place | {"content_index": 0}

    def _response(self, status, output, usage):
        head = {"id": f"resp_{self.name}", "object": "response", "created_at": CREATED, "model": self.model}
        details = {"reason": "max_output_tokens"} if status == "incomplete" else None
        return head | {"status": status, "incomplete_details": details, "output": output, "usage": usage}

    def _event(self, kind, **fields):
        self._number += 1
        if self.engine == LLAMA_CPP:
            fields = {key: value for key, value in fields.items() if not key.endswith("_index")}
        else:
            fields["sequence_number"] = self._number
        return _named(fields | {"type": f"response.{kind}"})


class OllamaWriter(Writer):
    content_type = "application/x-ndjson"

    def closing(self):
        return [encode(self._last_line()) + b"\n"]

    def failing(self):
        return [b'{"error":"an error was encountered while running the model: unexpected EOF"}\n']

    def whole(self):
        return self._last_line(self.run.text, self.run.reasoning, self._calls)

    def _reasoning(self, text):
        return [encode(self._line(thinking=text)) + b"\n"]

    def _text(self, text):
        return [encode(self._line(text)) + b"\n"]

    def _call(self, tool):
        return [encode(self._line(calls=self._calls)) + b"\n"]

    def _arguments(self, text):
        return []  # They came with the name.

    def _line(self, text="", thinking="", calls=()):
        more = {"thinking": thinking} if thinking else {}
        if calls:
            functions = [{"index": 0, "name": tool, "arguments": json.loads(each)} for tool, each in calls]
            more["tool_calls"] = [{"id": f"call_{self.name}", "function": each} for each in functions]
        if self.run.order.route == OLLAMA_CHAT:
            content = {"message": {"role": "assistant", "content": text, **more}}
        else:
            content = {"response": text, **more}
        return {"model": self.model, "created_at": "2027-01-15T08:00:00Z", **content, "done": False}

    def _last_line(self, *content):
        prompt, output = self.run.usage
        reason = "length" if self.run.finish == "length" else "stop"
        counts = {"prompt_eval_count": prompt, "eval_count": output}
        return self._line(*content) | {"done": True, "done_reason": reason, **counts}


WRITERS = {
    CHAT: ChatWriter,
    COMPLETIONS: CompletionWriter,
    MESSAGES: MessagesWriter,
    RESPONSES: ResponsesWriter,
    OLLAMA_CHAT: OllamaWriter,
    OLLAMA_GENERATE: OllamaWriter,
}
