"""The database, which is the only truth. One implementation serves SQLite and PostgreSQL.

The terms used here:

- A *stream* is one role of one run. A *sender* is one process that pushes to it (`steps.Sender`).
- A *record* is part or all of what one sender measured in one step.
- A step *closes* when every rank has finished it, or when it times out. Its records are then
  *pooled* into one set of values, which is written to the *log*.
- A job that restarts is a new *launch*. It *supersedes* the steps that it redoes. They stay in the
  database, but no longer *count*: only a read that names their attempt shows them.

A push takes this path, and all but the first module work inside one transaction:

    writer      parses and batches the pushes that arrive together
    ingest      finds the sender in the `roster`, and drops repeated records
    admission   drops the names and slices that pass a limit
    rollbacks   gives a process that went back to earlier steps a new sender
    checkpoints keeps the checkpoints that the push names
    configs     keeps its config and tags
    closing     closes, amends and supersedes steps, by the `headcount` of their ranks
    log_writer  pools each closed step, and updates the `log` and the `totals`

Background workers do the rest, each in short transactions:

    timeouts    closes the steps that some rank never finished
    blocks      caches closed steps as columns, so that a long series takes few reads
    compaction  merges an old step's records into one, to save disk
    deleting    removes the rows of a deleted run, and `space` gives their disk space back

Rollouts take a path of their own, in `attachments`.

Readers use `runs`, `series`, `points` and `detail`, or follow the `log`.
"""
