"""Seeds for the generators that plans draw from. No key, noise or sample comes from them."""

import hashlib
import json
import os
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

# In the state of torch's generator, the Mersenne Twister's 624 words of 8 bytes follow 24 bytes.
TWISTER_WORDS = slice(3, 627)


def derive_seed(*labels: int | str) -> int:
    """A 63-bit seed that depends on every label, and is the same in every process."""
    return int.from_bytes(hashlib.sha256(json.dumps(labels).encode()).digest()[:8], "big") >> 1


@contextmanager
def forked_torch_generators(device: torch.device | None = None) -> Iterator[None]:
    """Undo the draws from torch's generators for the CPU and for this device."""
    with torch.random.fork_rng([device] if _is_cuda(device) else []):
        yield


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed the global generators that plans draw from, and give the caller's back afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with forked_torch_generators(device):
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        if _is_cuda(device):
            _seed_cuda(seed, device)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


@contextmanager
def secretly_seeded(device: torch.device | None = None) -> Iterator[None]:
    """As `seeded`, from the operating system."""
    with seeded(0, device):
        reseed_globals(device)
        yield


def reseed_globals(device: torch.device | None = None) -> None:
    """Give the global generators new states from the operating system.

    Torch and NumPy keep 32 bits of a plain seed, few enough to try them all, so they get more.
    """
    random.seed(os.urandom(32))
    np.random.seed(np.frombuffer(os.urandom(32), np.uint32))
    reseed_torch(torch.default_generator)
    if _is_cuda(device):
        _seed_cuda(_secret_seed(), device)
    elif device is not None and device.type == "mps":
        torch.mps.manual_seed(_secret_seed())


def reseed_torch(generator: torch.Generator) -> None:
    """Give it a new state from the operating system."""
    generator.manual_seed(_secret_seed())  # A GPU's generator keeps all 64 bits.
    if generator.device.type == "cpu":
        state = generator.get_state()
        state.numpy().view(np.int64)[TWISTER_WORDS] = np.frombuffer(os.urandom(624 * 4), np.uint32)
        generator.set_state(state)


def _secret_seed() -> int:
    return int.from_bytes(os.urandom(8), "big")


def _is_cuda(device: torch.device | None) -> bool:
    return device is not None and device.type == "cuda"


def _seed_cuda(seed: int, device: torch.device | None) -> None:
    with torch.cuda.device(device):
        torch.cuda.manual_seed(seed)
