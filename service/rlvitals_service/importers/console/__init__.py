"""Trainers' console output, in which a few lines hold metrics and the rest is other text.

Each module reads one way of printing metrics, but for `dicts` and `progress`, which serve them.
They stream the file, because a log can be far larger than the metrics in it.
"""
