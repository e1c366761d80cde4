"""Everything that `/metrics` exposes."""
