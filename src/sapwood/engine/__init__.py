"""Requests in, tokens out: plan, run, commit."""
