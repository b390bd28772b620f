"""The store, which keeps usage, run-time tenants and keys, stored responses' owners, and learned slots.

keeper.py     keeps the core and the store in step, off the event loop
usage.py      adds usage, folds it, and reads what budgets need; reports.py adds it up for people
roster.py     tenants and keys
memories.py   what the broker would else forget: pins and learned slots
database.py   opens SQLite or PostgreSQL, and runs transactions; sqlite_file.py puts a deleted file back
tables.py     the format; migrations/ leads to it from each earlier one
"""
