"""Give the database an identity, and senders what tells their launches and gaps apart."""

import secrets

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    for column in (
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
    ):
        op.add_column("senders", column)
    op.execute("UPDATE senders SET active_at = heard_at")
    # Reporters chose 0, or the time of the launch, unless they were given an attempt.
    op.execute(
        "UPDATE senders SET given_attempt = attempt WHERE started > 0 "
        "AND (attempt = 0 OR (attempt > 1000000000 AND ABS(attempt - started) < 86400))"
    )
    op.execute(f"INSERT INTO counters (name, value) VALUES ('database', {secrets.randbits(62)})")
