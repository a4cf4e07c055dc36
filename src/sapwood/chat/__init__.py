"""Conversations as prompts, and replies as thinking, text and tool calls."""
