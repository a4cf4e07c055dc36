"""Prometheus metrics and the periodic log line."""
