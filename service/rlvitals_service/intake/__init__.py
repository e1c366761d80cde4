"""Parsing and checking a push, as pure functions.

`parse` turns bytes into a `wire.Push`, and `check` turns that into the `CheckedPush` that the store
takes. Both raise `wire.PushError`. Limits that depend on what a run already holds are the store's.
"""
