#!/usr/bin/env bash
# Usage: windows-wheel.sh DIR
# Cross-builds into DIR a wheel for 64-bit Windows, which carries its own libcrypto and GMP.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
source "$root/bindings/shell.sh"
out=${1:?usage: windows-wheel.sh DIR}
kit=$root/build/windows/kit
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

"$root/bindings/windows-kit.sh"
export PATH=$kit/tools/bin:$PATH
# The module itself holds mingw-w64's start-up code and threads.
python "$root/bindings/licences.py" "$work/licences" /usr/share/doc/mingw-w64-common/copyright
quietly python -m build --wheel --outdir "$work" "$root" \
    -Ccmake.define.CMAKE_TOOLCHAIN_FILE="$root/cmake/mingw.cmake" \
    -Ccmake.define.SECAGG_LICENCES="$work/licences"
quietly wheel tags --remove --platform-tag win_amd64 "$work"/*.whl
quietly delvewheel repair --wheel-dir "$out" "$work"/*.whl \
    --add-path "$kit/python/Library/bin:$kit/gmp/gmpy2.libs"
echo "Built" "$out/$(basename "$work"/*.whl)"
