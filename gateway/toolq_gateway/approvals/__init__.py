"""Lets staff decide on held calls: who may decide on which, and the pages on which they do."""
