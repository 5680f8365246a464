"""JAX training. Importing this does not import JAX: only workers need it."""

from trainwire.jax._trainer import JaxTrainer

__all__ = ["JaxTrainer"]
