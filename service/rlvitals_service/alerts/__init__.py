"""Alerts: rules over closed steps, their causes, and their delivery."""
