"""One round of each scheme in which only one site of three has switched to secagg.

Run it in Fed-BioMed's environment: python examples/fedbiomed/mixed_round.py
"""

import secrets
from itertools import combinations

from fedbiomed.common import secagg as original
from fedbiomed.common.utils import get_default_biprime

from secagg.integrations import fedbiomed as switched

ROUND = 1
LIBRARY = {"a": switched, "b": original, "c": original}
UPDATES = {"a": [0.5, -1.0], "b": [1.0, 0.0], "c": [-0.5, 2.0]}
SAMPLES = {"a": 100, "b": 200, "c": 100}
SITES, TOTAL = list(LIBRARY), sum(SAMPLES.values())


def lom_round():
    shared = {site: {} for site in SITES}  # in a deployment, from Fed-BioMed's key exchange
    for left, right in combinations(SITES, 2):
        shared[left][right] = shared[right][left] = secrets.token_bytes(32)
    replies = [
        library.SecaggLomCrypter("secagg-id").encrypt(
            ROUND, site, UPDATES[site], shared[site], SITES, weight=SAMPLES[site]
        )
        for site, library in LIBRARY.items()
    ]
    return original.SecaggLomCrypter().aggregate(replies, TOTAL)


def joye_libert_round():
    biprime, keys = get_default_biprime(), {site: secrets.randbits(2040) for site in SITES}
    replies = [
        library.SecaggCrypter().encrypt(
            len(SITES), ROUND, UPDATES[site], keys[site], biprime, weight=SAMPLES[site]
        )
        for site, library in LIBRARY.items()
    ]
    return original.SecaggCrypter().aggregate(
        ROUND, len(SITES), replies, -sum(keys.values()), biprime, TOTAL, num_expected_params=2
    )


if __name__ == "__main__":
    print("LOM:", [round(value, 2) for value in lom_round()])
    print("Joye-Libert:", [round(value, 2) for value in joye_libert_round()])
