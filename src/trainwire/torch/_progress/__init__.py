"""`Progress`: loops that go on after a restart where they were, with state from the memory of the hosts.

`loops` has the public class, and `recovery` what it and the callbacks do at the start and at each step.
"""
