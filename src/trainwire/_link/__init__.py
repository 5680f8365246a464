"""Connections between hosts: framing, the secret, admission and bulk data."""
