"""Commands, process supervision, the training loop and checkpoints."""
