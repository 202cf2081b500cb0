"""A verdict in the terminal and in files."""
