"""Which KV pages are free, which are worth keeping, and where. Integers and bytes only."""
