"""`rlvitals demo`: a real, tiny RL run with a real fault. Only its ranks import torch."""
