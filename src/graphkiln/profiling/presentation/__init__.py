"""A profile as the user gets it: the result, its rows, and their tables and text."""
