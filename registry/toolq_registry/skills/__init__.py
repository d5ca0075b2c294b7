"""Gathers skills from their providers, and publishes them."""
