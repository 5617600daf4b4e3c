"""For `torch.compile`: which weights to pack, and whether they have changed since."""
