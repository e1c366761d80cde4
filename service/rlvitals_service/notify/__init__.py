"""Getting notifications to receivers, through a durable outbox.

`receivers/` has a module for each type of receiver, built on `receiver`, `endpoint` and `message`.
None of those imports the store, because the settings import them. `outbox` does all the storing.
"""
