"""`capq forwarder`, which stands in for llm-engine's."""
