"""Flower, set up for one fleet, and its Fleet tab."""
