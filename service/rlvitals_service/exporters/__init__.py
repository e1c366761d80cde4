"""Handing pooled values on to Prometheus and W&B."""
