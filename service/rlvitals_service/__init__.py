"""The rlvitals sidecar and command. Everything here is internal: use the HTTP API."""
