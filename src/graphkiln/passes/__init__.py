"""Graph in, graph out: one file a pass, and `pipeline` gives their order."""
