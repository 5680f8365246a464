"""Hosts from a Ray cluster."""
