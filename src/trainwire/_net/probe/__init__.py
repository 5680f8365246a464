"""The part of a survey that runs on each host and touches sockets."""
