"""Alembic runs this file, with the open transaction that `database.migrate` gives it."""

from alembic import context

from capq.broker.store import tables

if hasattr(context, "config"):  # Else it was only imported.
    context.configure(context.config.attributes["connection"], version_table=tables.version.name)
    context.run_migrations()
