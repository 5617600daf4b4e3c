"""The steps by which a graph grows: each adds a few nodes to a sketch `g`, starting at `x`."""
