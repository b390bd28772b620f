"""The way from each API to the neutral model, and back. Nothing here does I/O.

A stream that only passes through never comes here.

translation.py  what all APIs have in common
chat.py, messages.py, responses.py, ollama.py  one API each
portable.py     a request as a chat that any server takes; translator.py turns that chat's answer back
"""

from capq.apis.translation import chat, messages, ollama, responses
from capq.apis.translation.translation import Translation

CHAT = Translation(chat.read, chat.ChatWriter, chat.to_chat)
COMPLETIONS = Translation(chat.read, chat.CompletionWriter, chat.to_chat, "/v1/completions")
MESSAGES = Translation(messages.read, messages.MessagesWriter, messages.to_chat, limit="max_tokens")
RESPONSES = Translation(
    responses.read, responses.ResponsesWriter, responses.to_chat, limit="max_output_tokens"
)
OLLAMA = Translation(ollama.read, ollama.OllamaWriter, ollama.to_chat)

TRANSLATIONS = {
    "/v1/chat/completions": CHAT,
    "/chat/completions": CHAT,
    "/v1/completions": COMPLETIONS,
    "/v1/messages": MESSAGES,
    "/v1/responses": RESPONSES,
    "/responses": RESPONSES,
    "/api/chat": OLLAMA,
    "/api/generate": OLLAMA,
}
