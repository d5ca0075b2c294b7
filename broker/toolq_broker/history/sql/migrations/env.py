"""Alembic runs this file. The caller gives the connection, in a transaction that holds the lock."""

from alembic import context

context.configure(**context.config.attributes, transactional_ddl=True)
context.run_migrations()
