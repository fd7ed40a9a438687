import gc
import os
from importlib import metadata

# The tests need eight devices, so they and the processes that they start leave accelerators alone.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
# Each core has a worker of its own, so threads in BLAS would only wait for each other.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
if metadata.version("jaxlib").startswith("0.10."):
    # This XLA compiles small programs much faster with its older code generator.
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")

import jax

jax.config.update("jax_num_cpu_devices", 8)
# Most of the suite's time would go into optimising machine code that runs once.
jax.config.update("jax_disable_most_optimizations", True)
# JAX's caches hold millions of objects, which the collector would scan again and again.
gc.set_threshold(100_000, 20, 100)
