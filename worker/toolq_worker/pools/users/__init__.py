"""Servers that take each user's own credentials, and so have a connection for each user."""
