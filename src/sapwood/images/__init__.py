"""Turns the images of a request into tiles of pixels, and into the text that stands for them."""
