#!/bin/sh
# Usage: fedbiomed-env.sh DIR
# Builds or refreshes a virtual environment with Fed-BioMed and this checkout of secagg.
# Fed-BioMed needs one of its own: Python 3.10 or 3.11 (set PYTHON), and an old `cryptography`.
set -eu
env=${1:?usage: fedbiomed-env.sh DIR}
root=$(cd "$(dirname "$0")/../.." && pwd)

[ -x "$env/bin/pip" ] || "${PYTHON:-python3}" -m venv "$env"
# Its full list of dependencies takes several GB. These are what its secure aggregation imports.
"$env/bin/pip" install -q --no-deps fedbiomed==6.4.1
"$env/bin/pip" install -q --no-warn-conflicts -e "$root" hypothesis pytest torch==2.13.0 \
    "cryptography~=40.0" "gmpy2>=2.1.2,<2.2" "grpcio~=1.82.0" "grpcio-tools~=1.82.0" \
    "msgpack~=1.0" "packaging~=24.1" "pyopenssl~=23.1.1" "tabulate>=0.9,<0.10" "tinydb~=4.7.1"
