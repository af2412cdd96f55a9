"""Seeds for the generators that plans draw from. No key, noise or sample comes from them."""

import json
import os
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from .._base.openssl import new_sha256

# In the state of torch's generator, the Mersenne Twister's 624 words of 8 bytes follow 24 bytes.
TWISTER_WORDS = slice(3, 627)

Generator = torch.Generator | np.random.Generator | np.random.RandomState | random.Random
GLOBAL_GENERATORS = (torch.default_generator, np.random.mtrand._rand, random._inst)


def derive_seed(*labels: int | str) -> int:
    """A 63-bit seed that depends on every label, and is the same in every process."""
    return int.from_bytes(new_sha256(json.dumps(labels).encode()).digest()[:8], "big") >> 1


@contextmanager
def forked_torch_generators(device: torch.device | None = None) -> Iterator[None]:
    """Undo the draws from torch's generators for the CPU and for this device."""
    if device is not None and device.type in ("cuda", "mps"):
        fork = torch.random.fork_rng([device], device_type=device.type)
    else:
        fork = torch.random.fork_rng([])
    with fork:
        yield


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed the global generators that plans draw from, and give the caller's back afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with forked_torch_generators(device):
        seed_python_and_numpy(seed)
        torch.default_generator.manual_seed(seed)
        _seed_device(seed, device)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def seed_python_and_numpy(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)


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
    reseed_generator(torch.default_generator)
    _seed_device(_secret_seed(), device)


def seed_generator(generator: Generator, seed: int) -> None:
    """Seed it in place, for whoever holds it. Torch's take a seed of at most 64 bits."""
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, np.random.RandomState):
        if isinstance(bits := generator._bit_generator, np.random.MT19937):
            generator.seed(np.frombuffer(seed.to_bytes(32, "big"), ">u4"))
        else:
            generator.set_state(np.random.RandomState(type(bits)(seed)).get_state(legacy=False))
    else:
        generator.seed(seed)


def reseed_generator(generator: Generator) -> None:
    """Give it a new state from the operating system."""
    if not isinstance(generator, torch.Generator):
        seed_generator(generator, int.from_bytes(os.urandom(32), "big"))
        return
    generator.manual_seed(_secret_seed())  # A GPU's generator keeps all 64 bits.
    if generator.device.type == "cpu":
        state = generator.get_state()
        state.numpy().view(np.int64)[TWISTER_WORDS] = np.frombuffer(os.urandom(624 * 4), np.uint32)
        generator.set_state(state)


def _secret_seed() -> int:
    return int.from_bytes(os.urandom(8), "big")


def _seed_device(seed: int, device: torch.device | None) -> None:
    if device is not None and device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)
    elif device is not None and device.type == "mps":
        torch.mps.manual_seed(seed)
