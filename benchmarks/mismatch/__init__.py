"""Batches that a pretrained model really sampled under each cause of a mismatch."""
