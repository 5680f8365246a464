"""What the trainers of all frameworks share, and WorkerGroup."""
