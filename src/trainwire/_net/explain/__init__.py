"""Pure functions from a report to findings, and from findings to text."""
