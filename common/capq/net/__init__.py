"""The I/O that both sides need: addresses, TLS, proxies, HTTP/2, gRPC, and files and their locks."""
