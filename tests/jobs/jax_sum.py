"""A JAX script that leaves its addresses to the launcher. With `--connect` it calls trainwire itself."""

import importlib.util
import sys

importlib.util.find_spec("jax")  # as libraries do, to see whether it is installed

import jax  # noqa: E402

if "--connect" in sys.argv:
    import trainwire

    trainwire.connect()

jax.distributed.initialize()
total = jax.pmap(lambda part: jax.lax.psum(part, "all"), "all")(jax.numpy.array([jax.process_index() + 1]))
print(f"SUM {total.item()} of {jax.process_count()}", flush=True)
