"""How capq's processes start, stop and outlast trouble on their host."""
