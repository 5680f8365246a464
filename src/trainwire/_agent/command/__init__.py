"""A host's part in a job that is a command, whose own launcher starts the workers."""
