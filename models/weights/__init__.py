"""Weights as NumPy arrays: reading, writing, and fitting them to a model. None of it needs Paddle."""
