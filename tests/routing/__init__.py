"""Which pool a request goes to, and what the frontend reads of it on the way."""
