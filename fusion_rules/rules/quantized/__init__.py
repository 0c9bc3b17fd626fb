"""The rules for 8- and 16-bit data."""
