"""Files in, validated settings out."""
