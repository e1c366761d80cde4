"""Parsing and checking a push, as pure functions."""
