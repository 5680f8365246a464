"""Every decision about a run, as a pure function. `table.py` is the place to start."""
