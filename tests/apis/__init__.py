"""What capq knows of each API: its prompts, its errors, its stored answers and its SDK."""
