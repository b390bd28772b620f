"""How capq's processes reach each other and the replicas: addresses, TLS, proxies and gRPC channels."""
