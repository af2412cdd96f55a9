#!/bin/sh
# Makes sure that a compiler and the headers of libcrypto, GMP and Python are there.
# Installs them where it has the right to; otherwise prints the line that does.
set -eu
python=${PYTHON:-python3}

ready() {
    include=$("$python" -c 'import ensurepip, sysconfig; print(sysconfig.get_path("include"))') &&
        printf '#include <%s>\n' Python.h gmp.h openssl/evp.h |
        ${CC:-cc} ${CFLAGS:-} -I"$include" -E -x c - >/dev/null
} 2>/dev/null
has() { command -v "$1" >/dev/null; }

# On macOS the compiler looks in none of Homebrew's folders, and Homebrew must not run as root.
if [ "$(uname)" = Darwin ] && has brew; then
    brew list --versions gmp openssl@3 >/dev/null || brew install gmp openssl@3
    CFLAGS="${CFLAGS:-} -I$(brew --prefix gmp)/include -I$(brew --prefix openssl@3)/include"
fi

ready && exit 0
if has apt-get; then
    line="apt-get update && apt-get install -y build-essential libssl-dev libgmp-dev python3-dev python3-venv"
elif has dnf; then
    line="dnf install -y gcc openssl-devel gmp-devel python3-devel"
elif has apk; then
    line="apk add build-base openssl-dev gmp-dev python3-dev"
else
    echo "Install a C compiler, Python 3.10+, and the headers of OpenSSL and GMP." >&2
    exit 1
fi

if [ "$(id -u)" = 0 ]; then
    sh -c "$line" || true
elif has sudo && sudo -n true 2>/dev/null; then
    sudo sh -c "$line" || true
fi
ready && exit 0
echo "A compiler or a header is missing. Run: sudo sh -c '$line'" >&2
exit 1
