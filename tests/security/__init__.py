"""Secrets, TLS, and what a client must not reach or use up."""
