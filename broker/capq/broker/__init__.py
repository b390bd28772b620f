"""The broker: a core without I/O, and the shell that connects it to gRPC, probes and the clock."""
