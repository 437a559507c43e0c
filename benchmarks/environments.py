"""A virtual environment for each peer, whose requirements conflict with distrec's."""

import shutil
import subprocess
from pathlib import Path

BENCHMARKS_DIRECTORY = Path(__file__).parent
# The peers need NumPy 1 or an old Ray, which have no builds for later versions.
PYTHON = "python3.11"


def get_peer_python(peer: str) -> Path:
    """The interpreter with `peers/<peer>.txt` installed."""
    requirements = BENCHMARKS_DIRECTORY / "peers" / f"{peer}.txt"
    home = BENCHMARKS_DIRECTORY / ".envs" / peer
    python, installed = home / "bin" / "python", home / requirements.name
    if not installed.exists() or installed.read_text() != requirements.read_text():
        subprocess.run([PYTHON, "-m", "venv", home], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", "-r", requirements], check=True)
        shutil.copy(requirements, installed)
    return python
