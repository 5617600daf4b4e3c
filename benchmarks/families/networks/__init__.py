"""The networks, at realistic widths and modest depths. A function for each case builds it."""
