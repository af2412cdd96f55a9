#!/bin/sh
# Usage: fedbiomed-env.sh DIR
# Builds or refreshes a virtual environment with Fed-BioMed and this checkout of secagg.
# Fed-BioMed needs one of its own: Python 3.10 or 3.11 (set PYTHON), and an old `cryptography`.
set -eu
env=${1:?usage: fedbiomed-env.sh DIR}
root=$(cd "$(dirname "$0")/../.." && pwd)

[ -x "$env/bin/pip" ] || "${PYTHON:-python3}" -m venv "$env"
"$root/tests/share-torch.sh" "$env"
# Its full list of dependencies takes several GB. These are what a researcher and a node need
# for tables, at its own pins.
"$env/bin/pip" install -q --no-deps fedbiomed==6.4.1
"$env/bin/pip" install -q --no-warn-conflicts -e "$root" hypothesis pytest torch==2.13.0 \
    "cryptography~=40.0" "declearn>=2.0,<2.9" "gmpy2>=2.1.2,<2.2" "grpcio~=1.82.0" \
    "grpcio-tools~=1.82.0" "msgpack~=1.0" "nibabel~=5.3" "opacus>=1.4,!=1.5.4" "packaging~=24.1" \
    "pathvalidate~=3.0.0" "persist-queue>=0.5.1,<0.6" pillow "polars~=1.32.0" "psutil~=6.0.0" \
    "pyopenssl~=23.1.1" "python-minifier~=2.11" "tabulate>=0.9,<0.10" tensorboard "tinydb~=4.7.1"
