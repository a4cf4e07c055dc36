"""Guessing tokens ahead, which the model then checks as part of a request's backlog."""
