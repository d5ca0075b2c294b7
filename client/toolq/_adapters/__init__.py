"""What the adapters for agent frameworks have in common. Nothing here imports a framework."""
