"""Architectures, each written once against Ops."""
