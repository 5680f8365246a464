"""Notices a job that is stuck, slow, cut off or pre-empted."""
