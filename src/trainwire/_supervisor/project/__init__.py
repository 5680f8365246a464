"""The folder that a run is started from: what of it the run takes, and how that reaches the hosts."""
