"""A page for trying the model and watching the server."""
