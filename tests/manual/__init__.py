"""The examples in the README and the manual, run as they are written."""
