"""The formats that are MATLAB files."""
