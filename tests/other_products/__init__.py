"""What users of the vLLM affinity proxy, Ray Serve's HAProxy and GPUStack rely on. See docs/migration.md."""
