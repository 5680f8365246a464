"""Hosts that each start the same command, and join the one on the first host."""
