#!/usr/bin/env bash
# Installs secagg from a wheel built from the sdist, from the self-contained wheel and from a git URL
# (the last commit), each into a new environment outside the checkout, and runs the main job there:
# alone, with statistics, with torch, and with the oldest releases that pyproject.toml allows.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
source "$root/bindings/shell.sh"
versions=(3.10 3.11 3.12 3.13)
# It builds the wheel, and borrows the torch of the checkout's environment.
main=$("$root/.venv/bin/python" -c 'import sys; print("%d.%d" % sys.version_info[:2])')

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
mkdir tmp
export TMPDIR=$work/tmp PIP_DISABLE_PIP_VERSION_CHECK=1
unset PYTHONPATH

fail() {
  echo "packaging: $*" >&2
  exit 1
}

find_python() {
  local version=$1 candidate
  local probe='import sys, venv; print("%d.%d%s" % (*sys.version_info[:2], sys.abiflags))'
  # A pyenv shim is on PATH even where it does not run, so each candidate is tried.
  for candidate in "python$version" "${PYENV_ROOT:-${HOME:-}/.pyenv}/versions/$version".*/bin/python; do
    if [[ $("$candidate" -c "$probe" 2>/dev/null) == "$version" ]]; then
      "$candidate" -c 'import sys; print(sys.executable)'
      return
    fi
  done
  command -v micromamba >/dev/null ||
    fail "no Python $version; put python$version on PATH, or install it with pyenv, or install micromamba"
  quietly micromamba create -y -r "$work/mamba" -p "$work/python$version" \
    --override-channels -c conda-forge "python=$version" "python_abi=$version=*_cp${version/./}"
  echo "$work/python$version/bin/python"
}

pip_in() {
  quietly tools/bin/python -m pip --python "$1/bin/python" install "${@:2}"
}

run_job() {
  mkdir job
  (cd job && "$work/$1/bin/python" -I "$root/tests/packaging_job.py" "$2") ||
    fail "the job failed in $1 with $2"
  rm -r job
  echo "ok after ${SECONDS}s: $1, $2"
}

# check_install NAME VERSION SOURCE JOBS [options of pip]
check_install() {
  local env=$1-python$2 source=$3 job
  "${python[$2]}" -m venv --without-pip "$env"
  pip_in "$env" --no-compile "$source" "${@:5}"
  for job in $4; do
    if [[ $job == torch || $job == federation ]]; then
      "$root/tests/share-torch.sh" "$env"
      # The wheel again, which is installed already: this only adds the extra's libraries.
      pip_in "$env" --no-compile "${wheel}[${job/federation/federation,tensorboard}]" "${@:5}"
    elif [[ $job == stats ]]; then
      pip_in "$env" --no-compile "${wheel}[stats]" "${@:5}"
    fi
    run_job "$env" "$job"
  done
  rm -rf "$env"
}

declare -A python
for version in "${versions[@]}"; do
  python[$version]=$(find_python "$version")
done

quietly "${python[$main]}" -m venv tools
quietly tools/bin/python -m pip install --no-compile "pip>=22.3" abi3audit
quietly env PYTHON="${python[$main]}" "$root/bindings/wheel.sh" "$work/dist"
wheel=$(echo "$work"/dist/*-linux_*.whl)
bundled=$(echo "$work"/dist/*manylinux*.whl)
[[ $wheel == *-cp310-abi3-* ]] || fail "$wheel is not an abi3 wheel for Python 3.10 and later"
quietly tools/bin/abi3audit --strict "$wheel"

for version in "${versions[@]}"; do
  check_install bundled "$version" "$bundled" "numpy bundled"
done
check_install stats "${versions[0]}" "$wheel" stats
# Torch's own lower bound is left out: the registry has its old releases only with CUDA, at 3 GB.
sed -n '/^dependencies/,/^\[project.scripts/p' "$root/pyproject.toml" |
  grep -oE '"[a-z_-]+>=[0-9.]+"' | tr -d '"' | sed 's/>=/==/' | grep -v '^torch' >oldest.txt
grep -q '^numpy==' oldest.txt || fail "found no lower bounds in pyproject.toml"
check_install oldest "$main" "$wheel" "numpy federation" -c oldest.txt
# A study's handshake needs a later cryptography than a plain round does, and that a later cffi.
grep -vE '^(cryptography|cffi)' oldest.txt >oldest-for-studies.txt
check_install oldest-stats "$main" "$wheel" stats -c oldest-for-studies.txt
url=$(tools/bin/python -c 'import pathlib, sys; print(pathlib.Path(sys.argv[1]).as_uri())' "$root")
check_install git "$main" "git+$url" numpy
check_install wheel "$main" "$wheel" torch
