"""Writing C: blocks and loops, a kernel's arguments, and expressions as vector code."""
