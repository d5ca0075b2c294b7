"""Models and rules that every part shares. Nothing here does I/O."""
