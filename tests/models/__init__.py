"""Names with targets: their order, overflow, canaries, and providers."""
