"""What runs once on each host: the agent, its fork server and its file transfers."""
