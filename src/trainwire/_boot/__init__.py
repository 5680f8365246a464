"""Code that runs inside the user's own Python, which may be older than ours and lack trainwire.

This folder goes on PYTHONPATH, so its modules import only the standard library, the framework and, by relative
imports, each other.
"""
