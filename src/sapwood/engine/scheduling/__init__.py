"""Decides which sequences run in each step, and keeps their state."""
