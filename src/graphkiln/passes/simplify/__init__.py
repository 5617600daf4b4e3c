"""Passes that remove work: views, constants, repeats and unread elements."""
