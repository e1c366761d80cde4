"""Everything that `/metrics` exposes. `registry` puts the collectors together."""
