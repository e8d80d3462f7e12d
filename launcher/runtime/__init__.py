"""Starts ranks, watches them, and leaves nothing behind. It knows nothing about training.

The parent never computes. It holds a pipe to each rank, over which the rank reports its phase, its events,
and at last its result or failure; the parent sends back only requests to stop. From these the parent tells
the first cause of a failure from its echoes, and a stuck rank from those that wait for it.
"""
