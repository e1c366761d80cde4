"""Delivery of statistics to the sidecar, off the training thread."""
