#!/usr/bin/env bash
# Installs secagg from a wheel, the sdist and a git URL (the last commit), each into a new
# environment outside the checkout, and runs the main job there with NumPy alone and with torch.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
versions=(3.10 3.11 3.12 3.13)
main=3.11 # builds the wheel, and is the one that gets torch
torch=torch==2.13.0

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

quietly() {
  "$@" >"$work/log" 2>&1 || {
    tail -n 60 "$work/log" >&2
    fail "failed: $*"
  }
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

check_install() {
  local version=$2 source=$3 env=$1-python$2
  "${python[$version]}" -m venv --without-pip "$env"
  pip_in "$env" --no-compile "$source"
  run_job "$env" numpy
  if [[ $version == "$main" ]]; then
    # One copy of torch serves them all. It comes last on the path, and holds no secagg.
    echo "$work/torch" >"$env/lib/python$version/site-packages/torch.pth"
    pip_in "$env" --no-index "secagg[torch]" # passes only if the extra is satisfied as it is
    run_job "$env" torch
  fi
  rm -rf "$env"
}

declare -A python
for version in "${versions[@]}"; do
  python[$version]=$(find_python "$version")
done

quietly "${python[$main]}" -m venv tools
quietly tools/bin/python -m pip install --no-compile "pip>=22.3" build abi3audit
quietly tools/bin/python -m build --sdist --wheel --outdir dist "$root"
wheel=$(echo "$work"/dist/*.whl)
[[ $wheel == *-cp310-abi3-* ]] || fail "$wheel is not an abi3 wheel for Python 3.10 and later"
quietly tools/bin/abi3audit --strict "$wheel"
quietly tools/bin/python -m pip install --no-compile --target torch "$torch"

for version in "${versions[@]}"; do
  check_install wheel "$version" "$wheel"
done
check_install sdist "$main" "$work"/dist/*.tar.gz
url=$(tools/bin/python -c 'import pathlib, sys; print(pathlib.Path(sys.argv[1]).as_uri())' "$root")
check_install git "$main" "git+$url"
