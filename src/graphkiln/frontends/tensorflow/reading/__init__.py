"""Reads frozen graphs, SavedModels, checkpoints and Keras files."""
