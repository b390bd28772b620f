"""What users of the vLLM affinity proxy, Ray Serve's HAProxy and GPUStack rely on. See docs/migration.md.

Behaviour that every user of capq relies on, such as relaying bodies unchanged, is tested in tests/serving.
"""
