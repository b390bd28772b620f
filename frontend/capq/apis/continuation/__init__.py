"""Continues a stream that was cut. Nothing here does I/O.

Engines can continue only a chat or a completion. So a request of any API is continued as one of those, and
the new text is written as that API's events.

continuation.py  what all APIs have in common
openai.py, anthropic.py, responses.py  one API each
seam.py          joins the new text to the old
"""

from capq.apis.continuation.anthropic import MessagesContinuation
from capq.apis.continuation.continuation import Continuation
from capq.apis.continuation.openai import ChatContinuation, CompletionContinuation
from capq.apis.continuation.responses import ResponsesContinuation

CONTINUATIONS: dict[str, type[Continuation]] = {
    "/v1/chat/completions": ChatContinuation,
    "/chat/completions": ChatContinuation,
    "/v1/completions": CompletionContinuation,
    "/v1/messages": MessagesContinuation,
    "/v1/responses": ResponsesContinuation,
    "/responses": ResponsesContinuation,
}
