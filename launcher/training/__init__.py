"""A run: what the parent prepares and supervises, and the loop that each rank goes through."""
