"""The C that runs a plan: checks on entry, control flow and the launches of kernels."""
