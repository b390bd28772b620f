"""Finding replicas in files and in DNS."""
