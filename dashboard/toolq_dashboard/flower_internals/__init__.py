"""All use of Flower's private parts."""
