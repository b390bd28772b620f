"""A hosted API. It is never recognised or asked about itself: a pool's `provider` says that it is one."""

from __future__ import annotations

from capq.engines.engine import Engine

ENGINE = Engine(
    name="provider",
    api_routes="/v1/chat/completions /chat/completions /v1/completions /v1/messages /v1/messages/count_tokens"
    " /v1/responses /v1/responses/compact /v1/responses/input_tokens /v1/responses/{id}"
    " /v1/responses/{id}/cancel /v1/responses/{id}/input_items /v1/embeddings /v1/rerank /v1/moderations"
    " /v1/audio/transcriptions /v1/audio/translations /v1/audio/speech"
    " /v1/images/generations /v1/images/edits",
)

SCHEDULING_FIELDS = (
    *("cache_salt", "priority", "request_id", "session_id", "rid", "extra_key", "cache_prompt", "id_slot"),
    *("kv_transfer_params", "ec_transfer_params", "vllm_xargs", "data_parallel_rank", "routed_dp_rank"),
    *("bootstrap_host", "bootstrap_port", "bootstrap_room", "keep_alive", "timings_per_token", "verbose"),
    "stream_options.continuous_usage_stats",
)
"""The fields that tell an engine how to run a request. They do not change its answer."""

TUNING_FIELDS = (
    *(
        "top_k",
        "min_p",
        "typical_p",
        "repetition_penalty",
        "repeat_penalty",
        "repeat_last_n",
        "length_penalty",
    ),
    *("min_tokens", "ignore_eos", "stop_token_ids", "skip_special_tokens", "spaces_between_special_tokens"),
    *(
        "chat_template_kwargs",
        "include_reasoning",
        "separate_reasoning",
        "stream_reasoning",
        "reasoning_format",
    ),
    *("thinking_token_budget", "add_special_tokens", "truncate_prompt_tokens", "mm_processor_kwargs"),
)
"""The fields that tune an engine to its own model. They would mean nothing for another."""

DEMANDING_FIELDS = (
    *(
        "guided_json",
        "guided_regex",
        "guided_choice",
        "guided_grammar",
        "structured_outputs",
        "structural_tag",
    ),
    *("json_schema", "regex", "ebnf", "grammar", "allowed_token_ids", "bad_words", "use_beam_search"),
    *("continue_final_message", "chat_template", "documents", "prompt_embeds", "lora_path", "n_predict"),
    *("include_stop_str_in_output", "no_stop_trim", "prompt_logprobs", "return_token_ids"),
)
"""The fields of engines without which an answer would be wrong."""
