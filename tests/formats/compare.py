"""Comparing today's values with a sample's."""


def as_far_as(new, old):
    """`new` without the fields that it has gained since `old`. A lost field raises KeyError."""
    if isinstance(old, dict):
        return {key: as_far_as(new[key], value) for key, value in old.items()}
    if isinstance(old, list):
        return [as_far_as(*pair) for pair in zip(new, old, strict=True)]
    return new
