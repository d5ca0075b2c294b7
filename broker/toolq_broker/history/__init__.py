"""The history: the audit trail, copied into a SQL database, and the reading of calls from there and from Redis.

`keeper` fills it, and `reader` answers from it. They import `sql/`, and so SQLAlchemy, only once there is a database.
"""
