"""The functions that users call on tensors. They check their arguments, and `engine` computes."""
