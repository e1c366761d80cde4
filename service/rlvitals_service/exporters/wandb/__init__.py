"""The export to Weights & Biases."""
