"""From records to batches: the order of samples, and a loader that is safe on every platform."""
