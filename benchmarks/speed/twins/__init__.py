"""The benchmark's networks, loss and optimizer in PyTorch. Attribute names are those of Paddle's weights."""
