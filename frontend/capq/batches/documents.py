"""Files, batches and their lists in OpenAI's shapes."""

from __future__ import annotations

from capq.batches.layout import ENDED, Batch, File, Progress

Document = dict[str, object]

_TIMED = ("in_progress", "finalizing", "cancelling", *ENDED)


def of_file(file: File) -> Document:
    return {
        "id": file.id,
        "object": "file",
        "bytes": file.size,
        "created_at": file.created_at,
        "expires_at": file.expires_at,
        "filename": file.filename,
        "purpose": file.purpose,
        "status": "processed",
    }


def of_batch(batch: Batch, progress: Progress) -> Document:
    tokens = progress.tokens
    return {
        "id": batch.id,
        "object": "batch",
        "endpoint": batch.endpoint,
        "model": progress.model,
        "errors": {"object": "list", "data": progress.problems} if progress.problems else None,
        "input_file_id": batch.input_file_id,
        "completion_window": batch.completion_window,
        "status": progress.status,
        "output_file_id": progress.output_file and progress.output_file.id,
        "error_file_id": progress.error_file and progress.error_file.id,
        "created_at": batch.created_at,
        "expires_at": batch.expires_at,
        **{f"{status}_at": progress.reached_at.get(status) for status in _TIMED},
        "request_counts": {
            "total": progress.total,
            "completed": progress.completed,
            "failed": progress.failed,
        },
        "usage": {
            "input_tokens": tokens.input,
            "input_tokens_details": {"cached_tokens": tokens.cached},
            "output_tokens": tokens.output,
            "output_tokens_details": {"reasoning_tokens": tokens.reasoning},
            "total_tokens": tokens.input + tokens.output,
        },
        "metadata": batch.metadata,
    }


def of_page(found: list[Document], limit: int) -> Document:
    data = found[:limit]
    first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    return {
        "object": "list",
        "data": data,
        "first_id": first,
        "last_id": last,
        "has_more": len(found) > limit,
    }
