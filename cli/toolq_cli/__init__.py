"""The `toolq` command, and the local stack."""
