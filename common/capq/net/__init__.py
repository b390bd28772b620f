"""The I/O that both sides need: addresses, TLS, proxies, HTTP/2, gRPC channels, and files and their locks."""
