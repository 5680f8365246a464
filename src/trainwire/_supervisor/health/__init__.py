"""Notices a job that is stuck, slow or cut off."""
