"""A run: what the parent checks, prepares, supervises and shows. The loop itself is in `rank`."""
