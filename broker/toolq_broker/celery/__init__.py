"""Celery and kombu, extended at their extension points. Importing `toolq` loads none of this."""
