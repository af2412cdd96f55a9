"""The model and the step with which the adapters' bytes are counted."""

import numpy as np

ROUNDS = 5
TARGETS = {16: 4.1, 8: 2.1}  # bytes a value, by `bits`
LAYERS, WIDTH = 16, 512
VALUES = LAYERS * (WIDTH + 1) * WIDTH


def first_model():
    random, model = np.random.default_rng(0), {}
    for layer in range(LAYERS):
        for name, shape in [("weight", (WIDTH, WIDTH)), ("bias", WIDTH)]:
            model[f"layers.{layer}.{name}"] = random.standard_normal(shape, np.float32) / 20
    return model


def trained(model, site, round):
    """Every value moves, by an amount of its own at each site and in each round."""
    random = np.random.default_rng([site, round])
    return {
        name: values + random.standard_normal(values.shape, np.float32) / 1000
        for name, values in model.items()
    }
