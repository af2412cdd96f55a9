#!/usr/bin/env bash
# Usage: wheel.sh DIR
# Builds into DIR the sdist, a wheel from it that needs the system's libcrypto and GMP, and a
# manylinux wheel that carries its own copies. That one runs on any glibc as new as this machine's.
# It takes the libraries' licences from their Debian packages, so run it on Debian or Ubuntu.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
out=${1:?usage: wheel.sh DIR}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

"${PYTHON:-python3}" -m venv "$work/tools"
export PATH=$work/tools/bin:$PATH
pip install --quiet --no-compile auditwheel build patchelf wheel
python -m build --outdir "$work/plain" "$root"
auditwheel repair --wheel-dir "$work/repaired" "$work"/plain/*.whl
wheel unpack --dest "$work/unpacked" "$work"/repaired/*.whl
licences=$(echo "$work"/unpacked/*/*.dist-info/licenses)

# licence NAME LIBRARY TEXTS...: the package's own notice, then the texts that it refers to.
licence() {
  local library package
  library=$(realpath "$(${CC:-cc} -print-file-name="$2")")
  package=$(dpkg-query --search "$library" | cut -d: -f1)
  {
    echo "This wheel carries $1 as a shared library in secagg.libs, where it can be replaced."
    dpkg-query --show --showformat='It is built from the source package ${source:Package} ${source:Version}' "$package"
    echo " of $(. /etc/os-release && echo "$PRETTY_NAME"), unchanged."
    cat "/usr/share/doc/$package/copyright"
    (cd /usr/share/common-licenses && cat "${@:3}")
  } >"$licences/$1.txt"
}
licence OpenSSL libcrypto.so Apache-2.0
licence GMP libgmp.so LGPL-3 GPL-3

mkdir -p "$out"
wheel pack --dest-dir "$out" "$work"/unpacked/*
cp "$work"/plain/* "$out"
