import os
import shutil
import sys

from hypothesis import HealthCheck, settings

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
# The models are tiny, and idle OpenMP threads spin on the cores that other test processes need.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Thousands of synced commits are slow on a disk. A container's /dev/shm is often too small.
has_memory = sys.platform == "linux" and os.access("/dev/shm", os.W_OK)
if has_memory and shutil.disk_usage("/dev/shm").free > 2**32:
    os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", "/dev/shm")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")
