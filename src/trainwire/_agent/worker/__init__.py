"""What runs on each host: the agent, its fork server, and the code beside a training function."""
