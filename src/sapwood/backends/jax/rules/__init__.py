"""A rule for each type of node, in a file for each domain of `core/ops/`."""
