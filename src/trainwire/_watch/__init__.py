"""Watches a job that the user's own launcher runs, from one process on each host that the job does not depend on."""
