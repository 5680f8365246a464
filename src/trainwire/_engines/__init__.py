"""Engines reserve resources, start an agent on each host, and carry calls to it."""
