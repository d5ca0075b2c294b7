"""Alembic's scripts. After adding one, name it in `REVISION` of tables.py."""
