#!/bin/sh
# Usage: share-torch.sh ENV
# Links the torch of the checkout's .venv into another environment, to save installing it again.
# An environment of another Python version is left alone, and pip then installs torch as usual.
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
ask() { "$1/bin/python" -c "import importlib.util, pathlib, sys, sysconfig; print($2)"; }

[ "$(ask "$root/.venv" 'sys.version_info[:2]')" = "$(ask "$1" 'sys.version_info[:2]')" ] || exit 0
source=$(ask "$root/.venv" 'pathlib.Path(importlib.util.find_spec("torch").origin).parents[1]')
target=$(ask "$1" 'sysconfig.get_path("platlib")')
for part in "$source"/torch "$source"/torchgen "$source"/functorch "$source"/torch-*.dist-info; do
    [ -e "$target/${part##*/}" ] || ln -s "$part" "$target"
done
