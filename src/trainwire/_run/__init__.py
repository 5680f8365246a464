"""A run's directory: its config, events and checkpoints, and the views of them."""
