"""Messages and Responses on a server that has only chat, and what else capq changes to suit a server."""
