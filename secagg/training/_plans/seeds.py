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
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed the global generators that plans draw from, and give the caller's back afterwards."""
    gpus = [device] if device is not None and device.type == "cuda" else []
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(gpus):
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


@contextmanager
def secretly_seeded(device: torch.device | None = None) -> Iterator[None]:
    """As `seeded`, from the operating system.

    Torch and NumPy keep 32 bits of a seed, few enough to try them all, so whole states are drawn.
    """
    seed = int.from_bytes(os.urandom(8), "big")
    with seeded(seed, device):
        if device is not None and device.type == "mps":
            torch.mps.manual_seed(seed)
        words = np.frombuffer(os.urandom(2 * 624 * 4), np.uint32).reshape(2, 624)
        random.seed(os.urandom(32))
        np.random.set_state(("MT19937", words[0], 624, 0, 0.0))
        state = torch.get_rng_state()
        state.view(torch.int64)[TWISTER_WORDS] = torch.from_numpy(words[1].astype(np.int64))
        torch.set_rng_state(state)
        yield
