"""A Celery worker that holds supervised MCP connections and runs calls on them."""
