"""A run as people see it: its event log folded into a state, and that state as text or a page."""
