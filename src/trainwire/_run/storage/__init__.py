"""The run directory: its event log and its checkpoints."""
