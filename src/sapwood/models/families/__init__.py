"""A file for each family of models. The registry finds the classes here by `model_types`."""
