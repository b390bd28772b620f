"""What requests and answers look like in each API. Nothing here does I/O.

dialect.py     the interface of an API, and what plain JSON services have in common
openai.py, responses.py, anthropic.py, ollama.py, jobs.py, grpc.py   one dialect each
endpoints.py   finds the dialect and the kind of a request's path
body.py, parsing.py, prompts.py   read a request's body, and hash its prompt
outline.py, inflating.py   read a long or compressed body without holding a second copy
forms.py, editing.py   find the model in a form, and write a changed copy of a body
rewriting.py, signatures.py   write a request anew for a server that could not take it
limits.py      what a provider says of its rates and its credit
readers.py, gate.py, events.py   read along with an answer
shapes.py, answer.py   what an answer's events decode into, and what has been read of it
neutral.py, translation/   an answer in no API's words, and the way to and from each API
usage_api.py   the pages of OpenAI's usage API
http.py, errors.py   requests, heads and capq's own errors
"""
