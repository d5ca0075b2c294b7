"""The server `scripts`: Python from a model, run in a sandbox, whose calls are ordinary calls."""
