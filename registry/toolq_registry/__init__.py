"""Publishes tool generations, and looks after the calls that no worker does."""
