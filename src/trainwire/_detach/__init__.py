"""Runs that go on without the command that started them."""
