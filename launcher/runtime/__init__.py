"""Starts ranks on one machine or many, watches them, and leaves nothing behind. It knows nothing about training.

Each node has one parent process, which never computes. It holds a pipe to each of its ranks, over which the rank
reports its phase, its events, and at last its result or failure. The parent of node 0 is the supervisor: the other
nodes pass their ranks' reports on to it, and do as it says. From the reports it tells the first cause of a failure
from its echoes, and a stuck rank from those that wait for it. One machine is a cluster of one node.
"""
