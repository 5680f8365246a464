"""Takes the ranks' reports and files to stored checkpoints, and back to the hosts."""
