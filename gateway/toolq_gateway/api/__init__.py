"""The /v1 routes: the whole client as plain JSON over HTTP, for an agent that has only a token."""
