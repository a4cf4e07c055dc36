"""Turns what a caller asks for into requests, in the caller's thread."""
