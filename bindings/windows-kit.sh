#!/usr/bin/env bash
# Fetches into build/windows/kit what a cross build for Windows needs, on Debian or Ubuntu:
#   python     conda-forge's Python 3.12 and OpenSSL
#   gmp        gmpy2's wheel, which holds GMP's header and DLL
#   licences   those of the libraries that a wheel carries
#   tools      programs for this machine that make the wheel
set -euo pipefail
cd "$(dirname "$0")/.."
source bindings/shell.sh
kit=$PWD/build/windows/kit

need gcc-mingw-w64-x86-64-posix
[ "$kit/done" -nt bindings/windows-kit.sh ] && exit
if ! command -v micromamba >/dev/null; then
    echo "Install micromamba, which fetches conda-forge's Python and OpenSSL for Windows." >&2
    exit 1
fi
rm -rf "$kit"
mkdir -p "$kit/licences"

quietly "${PYTHON:-python3}" -m venv "$kit/tools"
quietly "$kit/tools/bin/pip" install --no-compile build delvewheel wheel
quietly env CONDA_OVERRIDE_WIN=10 CONDA_PKGS_DIRS="$kit/downloads" micromamba create -y \
    -r "$kit/mamba" -p "$kit/python" --platform win-64 --override-channels -c conda-forge \
    python=3.12 "openssl=3"
quietly "$kit/tools/bin/pip" install --no-compile --no-deps --target "$kit/gmp" \
    --platform win_amd64 --python-version 3.12 --only-binary :all: "gmpy2==2.3.*"

# licence NAME ORIGIN TEXTS...
licence() {
    {
        echo "This wheel carries $1 as a shared library in secagg.libs, where it can be replaced."
        echo "It is the build in $2."
        cat "${@:3}"
    } >"$kit/licences/$1.txt"
}
texts=/usr/share/common-licenses
openssl=$(basename "$kit"/python/conda-meta/openssl-*.json .json)
gmpy2=$(basename "$kit"/gmp/gmpy2-*.dist-info .dist-info)
licence OpenSSL "conda-forge's package $openssl" $texts/Apache-2.0
licence GMP "the Windows wheel of $gmpy2" $texts/LGPL-3 $texts/GPL-3
# The module itself holds mingw-w64's start-up code and threads.
cp /usr/share/doc/mingw-w64-common/copyright "$kit/licences/mingw-w64.txt"
touch "$kit/done"
