"""Says why a job is stuck or slow: pure functions of what was observed."""
