"""Tells people, by webhooks, of what needs them."""
