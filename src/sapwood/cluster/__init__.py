"""Replicas as an application of Ray Serve: an ingress in each proxy, and a router."""
