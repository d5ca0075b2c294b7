"""The contract on Redis: its keys, the scripts that change them, and Celery's view of both."""
