"""Hosts on which a command, such as ssh or srun, starts the agent."""
