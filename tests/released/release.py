"""The last release: its source from git, and what it wrote."""

import subprocess
from pathlib import Path

from tests.support.command import ROOT

COMMIT = "823539b"
SAMPLES = Path(__file__).with_name("samples")


def unpack(folder, commit=COMMIT):
    """Return the variables under which `gpuvigil` is that release, or None without git history."""
    archive = subprocess.run(["git", "-C", ROOT, "archive", commit], capture_output=True)
    if archive.returncode:
        return None
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return {"PYTHONPATH": str(folder / "src")}


def sample(name):
    return (SAMPLES / name).read_text()
