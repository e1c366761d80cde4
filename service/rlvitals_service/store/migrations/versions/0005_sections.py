"""Let a step's entry in the log be replaced, and let records be stored in sections.

Sections need no change of the schema, and the records that are already stored stay as they are.
But an earlier release would take them for damage, so this number must keep it out. See `codec`.
"""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    column = sa.Column("replaceable", sa.Boolean, nullable=False, server_default=sa.false())
    op.add_column("steps", column)
