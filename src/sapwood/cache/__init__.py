"""Which KV pages are free, and which are worth keeping. Integers only."""
