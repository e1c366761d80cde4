"""Trainers' console output, in which a few lines hold metrics and the rest is other text.

Each of `verl`, `transformers`, `numbered_dicts` and `boxes` reads one way of printing metrics.
They stream the file, because a log can be far larger than the metrics in it.
"""
