"""A real slurmctld and real slurmds, and an administrator's client."""

import os
import re
import subprocess
import tempfile
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from gpuvigil.formats.slurm.nodes import read_nodes
from gpuvigil.sim.service import service
from tests.support.background import Background
from tests.support.command import ROOT
from tests.support.waiting import eventually

METAL = "nameserver 127.0.0.1\nsearch hpc.example\n"
POD = "search slurm.svc.k8s.example svc.k8s.example k8s.example\noptions ndots:5\n"

_CLUSTERS = count(1)


class Slurm:
    def __init__(self, folder, nodes):
        self.folder = folder
        self.names = [f"gpu{number}" for number in range(1, nodes + 1)]
        network = f"127.{1 + os.getpid() % 250}.{200 + next(_CLUSTERS)}"
        self.addresses = {name: f"{network}.{name[3:]}" for name in self.names}
        (folder / "resolv.conf").write_text(METAL)
        self.env = {
            "SLURM_CONF": str(folder / "slurm.conf"),
            "CLUSTERMAX_RESOLV_CONF": str(folder / "resolv.conf"),
        }

    def run(self, *words):
        env = os.environ | self.env
        done = subprocess.run(words, env=env, cwd=self.folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def update(self, nodes, **fields):
        settings = (f"{key}={value}" for key, value in fields.items())
        self.run("scontrol", "update", f"NodeName={nodes}", *settings)

    def state(self, name):
        return self.run("sinfo", "-h", "-p", "gpu", "-n", name, "-o", "%T")

    def record(self, name):
        return read_nodes(self.run("scontrol", "show", "node", name))[name]

    def power_off(self, name):
        _script("halt", self.folder, name)

    def boot(self, name, missing_gpus=0):
        """Restart a node's slurmd, so that it registers as after a reboot."""
        self.power_off(name)
        whole = (gres := self.folder / "gres.conf").read_text()
        gres.write_text("".join(whole.splitlines(keepends=True)[missing_gpus:]))
        try:
            _script("boot", self.folder, name)
        finally:
            gres.write_text(whole)

    def drains(self):
        """Reasons by node, as sinfo has them."""
        lines = self.run("sinfo", "-h", "-N", "-p", "gpu", "-t", "drain", "-o", "%N %E")
        return dict(line.split(" ", 1) for line in lines.splitlines())

    def drains_ever(self):
        """Return each drain that slurmctld has logged, even a short one."""
        log = (self.folder / "logs/slurmctld.log").read_text()
        return re.findall(r"update_node: node (\S+) state set to DRAIN", log)

    def start_job(self, node, gpus=1):
        """Start a job that runs until `finish`."""
        script = "touch began-$SLURM_JOB_ID; until [ -e end-$SLURM_JOB_ID ]; do sleep 0.1; done"
        where = ("--output=/dev/null", f"--nodelist={node}", f"--gres=gpu:{gpus}")
        job = self.run("sbatch", "--parsable", *where, "--wrap", script)
        eventually((self.folder / f"began-{job}").exists)
        return job

    def job_state(self, job):
        return self.run("squeue", "-h", "-t", "all", "-j", job, "-o", "%T")

    def finish(self, job):
        (self.folder / f"end-{job}").touch()
        eventually(lambda: self.job_state(job) not in ("RUNNING", "COMPLETING"))
        return self.job_state(job)

    def next_jobs_node(self, *options):
        return self.run("srun", "--gres=gpu:1", *options, "printenv", "SLURMD_NODENAME")

    def reset(self):
        self.update(",".join(self.names), Comment="")
        for line in self.run("sinfo", "-h", "-N", "-p", "gpu", "-o", "%N %T").splitlines():
            name, state = line.split()
            if state.startswith(("drain", "down")):
                self.update(name, State="RESUME")
        eventually(lambda: self.run("sinfo", "-h", "-p", "gpu", "-o", "%T") == "idle")


def _script(verb, folder, *words, **variables):
    command = [ROOT / "scripts/slurm.sh", verb, folder, *words]
    subprocess.run(command, env=os.environ | variables, check=True, stdout=subprocess.DEVNULL)


@contextmanager
def slurm_cluster(nodes, *more_conf, gpus=8):
    # pytest's own folders are too deep for a Unix socket.
    with tempfile.TemporaryDirectory(prefix="slurm") as name, Background() as relays:
        more_conf = "\n".join(("SchedulerParameters=batch_sched_delay=0", *more_conf))
        _script("start", name, NODES=str(nodes), GPUS=str(gpus), MORE_CONF=more_conf)
        try:
            slurm = Slurm(Path(name), nodes)
            # Every slurmd binds to this host's address. A relay gives each node one of its own.
            config = (slurm.folder / "slurm.conf").read_text()
            for node, host, port in re.findall(
                r"NodeName=(gpu\d+) .*Addr=(\S+) Port=(\d+)", config
            ):
                relays.start(service([(host, int(port))], (slurm.addresses[node], int(port))))
                slurm.update(node, NodeAddr=slurm.addresses[node])
            yield slurm
        finally:
            _script("stop", name)


@contextmanager
def using(slurm, monkeypatch):
    """For one test: its commands find this cluster, and it leaves every node idle."""
    for name, value in slurm.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("CLUSTERMAX_DCGM_EXPORTER_URL", raising=False)
    try:
        yield slurm
    finally:
        slurm.reset()
