import gc
import os

import jax
import pytest
from gpu_waits import in_a_gpus_form
from hypothesis import settings
from jax.experimental.compilation_cache import compilation_cache

from pp_bandits.internals.options import OLDER_GENERATOR

os.environ["MPLBACKEND"] = "agg"
# Workers and commands share a GPU, of which each would otherwise take three quarters.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
# For the tests' own programs, such as NumPyro's samplers. The package makes its own choice.
os.environ["XLA_FLAGS"] = " ".join(
    [os.environ.get("XLA_FLAGS", ""), *(f"--{k}={v}".lower() for k, v in OLDER_GENERATOR.items())]
).strip()
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
gc.set_threshold(100_000)  # Tracing makes millions of objects.


@pytest.fixture(autouse=True, scope="session")
def own_compilation_cache(tmp_path_factory):
    """Shared by workers and commands. Set JAX_COMPILATION_CACHE_DIR to keep it between runs."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    folder = os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(shared / "compiled"))
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    compilation_cache.reset_cache()


@pytest.fixture
def as_on_a_gpu():
    with in_a_gpus_form():
        yield


@pytest.fixture(autouse=True, scope="module")
def release_compiled_code():
    yield
    jax.clear_caches()
    gc.collect()
