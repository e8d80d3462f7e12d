"""The formats that are written in JSON."""
