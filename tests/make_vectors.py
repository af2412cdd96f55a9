"""Write the published test vectors from the slow models alone.

Run `python tests/make_vectors.py docs/reference/vectors`. docs/reference/vectors.md says what the
files hold.
"""

import sys
from pathlib import Path

from vectors import fixed, handshake, noisy, patches, schemes, sessions, sized, threshold

FILES = {
    "sessions": sessions.sessions,
    "fixed": fixed.fixed_words,
    "sized": sized.sized_words,
    "noisy": noisy.noisy_words,
    "threshold": threshold.threshold,
    "sparse": threshold.sparse_graph,
    "joye-libert": schemes.joye_libert,
    "lattice": schemes.lattice,
    "handshake": handshake.handshake,
    "checked-sums": handshake.checked_sums,
    "joye-libert-tags": handshake.joye_libert_tags,
    "patches": patches.patches,
}

if __name__ == "__main__":
    (folder,) = map(Path, sys.argv[1:])
    folder.mkdir(exist_ok=True)
    for name, make in FILES.items():
        (folder / f"{name}.json").write_bytes(make().to_json().encode())
    assert "secagg" not in sys.modules, "the vectors must not rest on the product"
