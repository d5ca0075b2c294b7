"""`toolq up`: a whole fleet on one machine."""
