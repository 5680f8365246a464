"""Hosts that have each started the same command: for a run, or for the user's own launcher. The first one leads."""
