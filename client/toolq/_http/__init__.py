"""The backend that reaches a fleet through its gateway's /v1 routes, with a token."""
