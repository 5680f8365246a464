"""Real multi-host networks on one Linux machine, for tests and benchmarks."""

from tests.lab.hosts import Host, Lab, unavailable

__all__ = ["Host", "Lab", "unavailable"]
