"""Runs a job together with the hosts that have started the same command. Host 0 leads, and the others follow."""
