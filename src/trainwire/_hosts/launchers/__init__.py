"""Reads a job out of what the user already has: a command line, TF_CONFIG, or a scheduler's variables."""
