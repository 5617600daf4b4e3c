"""The table of nodes that every kind of source is read into."""
