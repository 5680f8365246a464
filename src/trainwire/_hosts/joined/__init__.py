"""Hosts that each start a command of ours, and find each other. The first one leads."""
