"""The machinery behind the public tensor functions."""
