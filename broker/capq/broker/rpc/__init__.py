"""The broker's gRPC service. Each module holds the methods of one kind, under their names in the protocol."""
