"""The messages between the supervisor, agents and workers, and the channel that carries them."""
