"""The network, its loss and weights, and the path from an image to polygons."""
