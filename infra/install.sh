#!/bin/sh
# `install.sh training` or `install.sh serving`: install the checkout into the Python on the path.
set -eu
cd "$(dirname "$0")/.."
export PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT="$PWD/constraints.txt"

python -m pip install ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch
if [ "$1" = training ]; then
    python -m pip install .
else
    python - <<'PYTHON' | python -m pip install --requirement /dev/stdin
import tomllib
from pathlib import Path

for needed in tomllib.loads(Path("pyproject.toml").read_text())["project"]["dependencies"]:
    if not needed.startswith(("ray[", "deepspeed", "tokenizers")):
        print(needed)
PYTHON
    python -m pip install --no-deps .
fi
