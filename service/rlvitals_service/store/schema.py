"""The tables. Any change here needs a migration in `migrations/versions`.

Rows are read into structs by position, so a struct's fields keep the order of its table's columns.
Deleting a run clears every table that has a column named `run` or `stream`.
"""

from typing import Any

import sqlalchemy as sa

metadata = sa.MetaData()

# A query can use a partial index only if it repeats the index's condition, with no parameter.
# The numbers are those of `steps.State`.
STEP_IS_OPEN = sa.text("state = 0")
STEP_IS_INCOMPLETE = sa.text("state < 2")

# SQLite stores a row under its primary key only if that is declared as exactly INTEGER.
_Id = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def _key(name: str, kind: Any = sa.BigInteger) -> sa.Column[Any]:
    return sa.Column(name, kind, primary_key=True, autoincrement=False)


def _required(name: str, kind: Any = sa.BigInteger) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False)


def _partial_index(name: str, where: sa.TextClause, *columns: str) -> sa.Index:
    return sa.Index(name, *columns, sqlite_where=where, postgresql_where=where)


# Named numbers, such as the last id given out, the lease, and each follower's position in the log.
counters = sa.Table(
    "counters",
    metadata,
    _key("name", sa.Text),
    _required("value"),
)

# One role of one run. See `streams.Stream`.
streams = sa.Table(
    "streams",
    metadata,
    _key("id", _Id),
    _required("run", sa.Text),
    _required("role", sa.Text),
    _required("created_at", sa.Double),
    _required("heard_at", sa.Double),
    _required("packed_through"),
    _required("unpacked"),
    _required("compacted_through"),
    _required("uncompacted"),
    _required("contents", sa.LargeBinary),
    sa.Index("streams_by_name", "run", "role", unique=True),
)

# A stream's running sums and latest means, so that a scrape reads no history.
totals = sa.Table(
    "totals",
    metadata,
    _key("stream", _Id),
    _required("data", sa.LargeBinary),
)

# Each process's progress, and the ranges of `seq` that it has delivered. See `steps.Sender`.
senders = sa.Table(
    "senders",
    metadata,
    _key("stream"),
    _key("attempt"),
    _key("number"),
    _required("rank"),
    _required("world_size"),
    _required("started", sa.Double),
    _required("high_step"),
    sa.Column("last_step", sa.BigInteger),
    _required("heard_at", sa.Double),
    _required("heartbeats", sa.Boolean),
    _required("closed", sa.Boolean),
    _required("seen", sa.LargeBinary),
    sa.Column("error", sa.Text),
    sa.Column("given_attempt", sa.BigInteger),
    sa.Column("rollbacks", sa.BigInteger, nullable=False, server_default="0"),
    sa.Column("clock_offset", sa.Double, nullable=False, server_default="0"),
    sa.Column("active_at", sa.Double, nullable=False, server_default="0"),
    sa.Column("resume_step", sa.BigInteger),
    sa.Column("resumed_at", sa.Double),
    sa.Column("prior_step", sa.BigInteger),
    sa.Column("strayed", sa.Boolean, nullable=False, server_default=sa.false()),
    sa.Column("finishes_from", sa.BigInteger, nullable=False, server_default="0"),
    sa.Column("superseded_from", sa.BigInteger),
    sa.Column("gaps", sa.LargeBinary),
    sa.Column("history", sa.LargeBinary),
    sa.Index("senders_by_process", "stream", "rank", "started"),
    sqlite_with_rowid=False,
)

# What each rank sent. See `records.StoredRecord`.
records = sa.Table(
    "records",
    metadata,
    _key("id", _Id),
    _required("stream"),
    _required("step"),
    _required("attempt"),
    _required("sender"),
    sa.Column("seq", sa.BigInteger),
    _required("last", sa.Boolean),
    _required("time", sa.Double),
    _required("data", sa.LargeBinary),
    sa.Column("merged", sa.LargeBinary),
    sa.Index("records_by_step", "stream", "step", "attempt"),
)

# Each attempt's steps. See `records.Step`.
steps = sa.Table(
    "steps",
    metadata,
    _key("stream"),
    _key("step"),
    _key("attempt"),
    _required("state", sa.Integer),
    _required("counted", sa.Boolean),
    _required("reporters", sa.LargeBinary),
    sa.Column("finished_at", sa.Double),
    sa.Column("announced", sa.Double),
    sa.Column("change", sa.BigInteger),
    _required("tallied"),
    sa.Column("replaceable", sa.Boolean, nullable=False, server_default=sa.false()),
    _partial_index("steps_open", STEP_IS_OPEN, "stream", "attempt", "finished_at"),
    _partial_index("steps_incomplete", STEP_IS_INCOMPLETE, "stream", "attempt", "step"),
    sqlite_with_rowid=False,
)

# The log of closed, amended and superseded steps, with their values then. See `log.Change`.
changes = sa.Table(
    "changes",
    metadata,
    _key("id", _Id),
    _required("stream"),
    _required("step"),
    _required("attempt"),
    _required("kind", sa.Text),
    _required("state", sa.Integer),
    _required("at", sa.Double),
    _required("time", sa.Double),
    sa.Column("data", sa.LargeBinary),
    sa.Index("changes_by_stream", "stream", "id"),
)

# A cache of closed steps as columns, for reading long series.
blocks = sa.Table(
    "blocks",
    metadata,
    _required("stream"),
    _required("metric", sa.Text),
    _required("first_step"),
    _required("last_step"),
    _required("data", sa.LargeBinary),
    sa.PrimaryKeyConstraint("stream", "metric", "first_step"),
    sa.Index("blocks_by_end", "stream", "last_step"),
)

# The index of rollouts: a row for each upload. See `attachments.saving`.
samples = sa.Table(
    "samples",
    metadata,
    _key("id", _Id),
    _required("stream"),
    _required("step"),
    _required("attempt"),
    _required("sender"),
    _required("size"),
    _required("digest", sa.LargeBinary),
    _required("headers", sa.LargeBinary),
    sa.Index("samples_by_step", "stream", "step", "attempt", "sender", "size"),
)

# The tokens of each response in a sample. `position` is its place in the sample's `headers`.
responses = sa.Table(
    "responses",
    metadata,
    _required("stream"),
    _required("sample"),
    _required("position"),
    _required("data", sa.LargeBinary),
    sa.PrimaryKeyConstraint("stream", "sample", "position"),
)

# Each launch's tags and config, as JSON. See `configs`.
configs = sa.Table(
    "configs",
    metadata,
    _key("stream"),
    _key("attempt"),
    _key("sender"),
    _required("rank"),
    _required("tags", sa.LargeBinary),
    _required("config", sa.LargeBinary),
)

# What alerts, exporters and the store itself remember about a run.
follower_state = sa.Table(
    "follower_state",
    metadata,
    _key("follower", sa.Text),
    _key("run", sa.Text),
    _key("key", sa.Text),
    _required("data", sa.LargeBinary),
)

# Every alert, firing or resolved.
alerts = sa.Table(
    "alerts",
    metadata,
    _key("id", _Id),
    _required("run", sa.Text),
    _required("firing", sa.Boolean),
    _required("data", sa.LargeBinary),
    sa.Index("alerts_by_run", "run"),
    sa.Index("alerts_by_state", "firing"),
)

# Notifications that a receiver has yet to take.
outbox = sa.Table(
    "outbox",
    metadata,
    _key("id", _Id),
    _required("receiver", sa.Text),
    _required("run", sa.Text),
    _required("data", sa.LargeBinary),
    sa.Index("outbox_by_receiver", "receiver", "id"),
)

# Streams whose rows are still being removed.
deleted = sa.Table("deleted", metadata, _key("id", _Id))
