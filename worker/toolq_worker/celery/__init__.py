"""The worker's side of Celery. All use of the private parts of Celery's worker is in this package."""
