"""Replicas on Ray Serve, behind one endpoint. The gateway and its policy import no Ray."""
