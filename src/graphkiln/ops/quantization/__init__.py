"""Quantising and dequantising, and the storage types of 8 bits or fewer."""
