"""Checks, evaluates and words the conditions of rules. It needs jsonschema-rs, which the client lacks."""
