"""The .kiln file format: its container and its manifest, read and written."""
