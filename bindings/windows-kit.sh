#!/usr/bin/env bash
# Fetches into build/windows/kit what a cross build for Windows needs, on Debian or Ubuntu:
#   python     conda-forge's Python 3.12 and OpenSSL
#   gmp        gmpy2's wheel, which holds GMP's header and DLL
#   tools      programs for this machine that make the wheel
set -euo pipefail
cd "$(dirname "$0")/.."
source bindings/shell.sh
kit=$PWD/build/windows/kit

need gcc-mingw-w64-x86-64-posix python3-venv
[ "$kit/done" -nt bindings/windows-kit.sh ] && exit
if ! command -v micromamba >/dev/null; then
    echo "Install micromamba, which fetches conda-forge's Python and OpenSSL for Windows." >&2
    exit 1
fi
rm -rf "$kit"

quietly "${PYTHON:-python3}" -m venv "$kit/tools"
quietly "$kit/tools/bin/pip" install --no-compile build delvewheel gmpy2 wheel
quietly env CONDA_OVERRIDE_WIN=10 CONDA_PKGS_DIRS="$kit/downloads" micromamba create -y \
    -r "$kit/mamba" -p "$kit/python" --platform win-64 --override-channels -c conda-forge \
    python=3.12 "openssl=3"
quietly "$kit/tools/bin/pip" install --no-compile --no-deps --target "$kit/gmp" \
    --platform win_amd64 --python-version 3.12 --only-binary :all: "gmpy2==2.3.*"
touch "$kit/done"
