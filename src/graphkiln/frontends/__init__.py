"""Front ends translate a model format into calls of the operator library."""
