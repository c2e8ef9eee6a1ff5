"""The first released format. New stores are created at the newest version, so it has no steps."""

revision = "1"
down_revision = None
