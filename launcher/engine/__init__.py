"""Trains any `Task`, and knows nothing about text.

in the parent   start (check the task, ready the run folder) -> restarts (supervise the ranks) -> display
in each rank    loop -> batches -> trainer (gradients, optimizer) -> recorder -> evaluation
"""
