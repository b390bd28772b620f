"""What engines are believed to have cached: one tree.py of all prompts, and a model.py for each engine."""
