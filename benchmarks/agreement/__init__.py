"""Holds the fast CPU path to plain Paddle, on one training step of other people's networks.

python -m benchmarks.agreement [--only NAME ...]
"""
