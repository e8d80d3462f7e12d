"""The formats with a text file for each image, and a line for each word."""
