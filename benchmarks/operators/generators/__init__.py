"""A module for each family of operators. `cases.py` imports every one."""
