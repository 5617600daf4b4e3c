"""Tells PyTorch's sources apart, and reads .pt2 files without running code from them."""
