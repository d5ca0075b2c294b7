"""The fleet as one MCP endpoint. Each request becomes a queued call, and a gateway keeps nothing but open streams."""
