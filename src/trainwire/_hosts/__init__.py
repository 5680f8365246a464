"""Providers of hosts: each reserves resources, and gives a connection to an agent on each host."""
