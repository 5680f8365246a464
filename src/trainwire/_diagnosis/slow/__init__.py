"""Where a job's time goes, and what would make it faster."""
