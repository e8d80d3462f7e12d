"""What runs inside each rank: the loop, its step, and what it records and evaluates."""
