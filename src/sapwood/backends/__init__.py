"""What runs a model's graph on a device."""
