"""Files, processes and the machine. Every other folder may import this one, which knows nothing about them."""
