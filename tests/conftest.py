import os

# The tests need eight devices, so they and the processes that they start leave accelerators alone.
os.environ.setdefault("JAX_PLATFORMS", "cpu")

import jax

jax.config.update("jax_num_cpu_devices", 8)
# Most of the suite's time would go into optimising machine code that runs once.
jax.config.update("jax_disable_most_optimizations", True)
