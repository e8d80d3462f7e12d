"""From any data set to batches: the order of samples, and a loader that is safe on every platform."""
