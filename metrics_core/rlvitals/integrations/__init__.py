"""Hooks into trainers. Each fails clearly at set-up, and after that only warns."""
