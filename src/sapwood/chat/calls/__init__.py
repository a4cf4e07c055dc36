"""The ways that models write tool calls. Each gives a grammar, and reads what it allows."""
