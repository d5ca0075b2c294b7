"""Checks and converts a call's arguments, for workers and dry runs. It needs jsonschema-rs, which the client lacks."""
