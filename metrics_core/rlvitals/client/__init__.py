"""Reading from a running sidecar."""
