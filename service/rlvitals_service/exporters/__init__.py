"""Handing pooled values on to Prometheus, W&B and files."""
