"""The batch-size adviser."""
