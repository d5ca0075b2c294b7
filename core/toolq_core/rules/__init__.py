"""Rules on a call's arguments.

The client imports only `rule`. The other modules need jsonschema-rs, which it doesn't install.
"""
