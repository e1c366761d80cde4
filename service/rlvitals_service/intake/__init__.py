"""Parsing and checking a push, as pure functions.

`parse` turns bytes into a `wire.Push`, and `check` turns that into the `CheckedPush` that the store
takes. Both raise `wire.PushError`. `excess` drops what passes the limits on a run.
"""
