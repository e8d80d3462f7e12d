"""The parts of `psenet predict`: which files are meant, their detections, and what is written about them."""
