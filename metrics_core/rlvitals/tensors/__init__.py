"""Tensor maths. The device reduces tokens to a row per sequence; the host does the rest."""
