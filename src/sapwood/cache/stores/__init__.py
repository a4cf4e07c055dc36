"""Places that keep pages by key. They know nothing of what a page holds."""
