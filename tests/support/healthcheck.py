"""A Slurm node's GPUs, with the health check's settings for them."""

import json
import shutil
import subprocess

from tests.support.command import GPUVIGIL
from tests.support.nvml.machine import Machine

HEALTHCHECK = f"{GPUVIGIL}-healthcheck"


class Node(Machine):
    def __init__(self, root, slurm=None, gpus=2, **settings):
        super().__init__(root, root.name, gpus)
        self.state = self.root / "state"
        self.settings = {
            "host_root": self.root,
            "kernel_log": self.kernel_log,
            "state_dir": self.state,
            "deadline": "30s",
            "hold": "0s",
        }
        if slurm:
            self.configure(slurm_conf=slurm.env["SLURM_CONF"], scontrol=shutil.which("scontrol"))
        self.configure(**settings)

    def configure(self, **settings):
        self.settings |= settings
        lines = (f"{key} = {json.dumps(it, default=str)}\n" for key, it in self.settings.items())
        (self.root / "settings.toml").write_text("".join(lines))

    def check(self, **variables):
        """With no more of an environment than slurmd gives."""
        env = {
            "SLURMD_NODENAME": self.name,
            "FAKE_NVML": str(self.root),
            "GPUVIGIL_HEALTHCHECK_SYSLOG": "syslog",
            "GPUVIGIL_HEALTHCHECK_SETTINGS": str(self.root / "settings.toml"),
            **variables,
        }
        done = subprocess.run([HEALTHCHECK], env=env, capture_output=True, text=True, timeout=60)
        assert done.stderr == ""
        return done.returncode, done.stdout
