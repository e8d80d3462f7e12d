"""From weights to polygons and scores. Training-time evaluation takes the same path."""
