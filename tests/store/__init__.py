"""The store on real SQLite and PostgreSQL: what it adds up, its format, and what it outlasts."""
