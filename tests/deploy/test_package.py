"""A wheel, and an install straight from git, each run from outside the checkout."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.command import ROOT
from tests.support.servers import live

# No index is asked: the build backend and the dependencies are those that the tests run with.
PIP = (sys.executable, "-m", "pip")
OFFLINE = ("--no-index", "--no-deps", "--no-build-isolation")


def run(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def repository(folder):
    """A copy of the working tree, committed, since git installs only what is."""
    shutil.copytree(ROOT / "src", folder / "src", symlinks=True)
    shutil.copytree(ROOT / "docs", folder / "docs")
    for name in (".gitignore", "LICENSE", "README.md", "pyproject.toml"):
        shutil.copy(ROOT / name, folder)
    git = ("git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@localhost")
    for words in (("init",), ("add", "."), ("commit", "--message=test")):
        run(*git, *words)
    return folder


def installed(source, folder):
    """The command, in a new environment that sees our dependencies but not the checkout."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    python = folder / "bin/python"
    run(python, "-m", "pip", "install", "--ignore-installed", *OFFLINE, source)
    assert Path(run(python, "-c", "import gpuvigil; print(gpuvigil.__file__)")).is_relative_to(
        folder
    )
    return folder / "bin/gpuvigil"


@pytest.mark.slow
def test_both_installs_run_the_demo_and_an_audit(tmp_path, serve):
    def trial(name, source):
        gpuvigil = installed(source, tmp_path / name)
        demo = run(gpuvigil, "demo", f"--output={name}.html")
        return demo, run(gpuvigil, "audit", exporter.url, "--expect-gpus=8", "--quick")

    exporter, source = serve(live()), repository(tmp_path / "source")
    run(*PIP, "wheel", *OFFLINE, source)
    (wheel,) = tmp_path.glob("gpuvigil-*-py3-none-any.whl")
    with ThreadPoolExecutor() as pool:
        for demo, audit in pool.map(trial, ("wheel", "git"), (wheel, f"git+file://{source}")):
            assert "Found 6 of 6 planted faults, with 0 other findings." in demo
            assert audit.startswith("OK  8 of 8 GPUs")
