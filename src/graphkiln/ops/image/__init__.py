"""Operators on images and boxes: resizing, sampling, colour and detection."""
