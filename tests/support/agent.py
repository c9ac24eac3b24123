"""`gpuvigil agent` as a process, on a fake machine."""

import http.client
import json
import os
import re
import subprocess
from contextlib import closing
from pathlib import Path

from gpuvigil.formats.metrics.page import read_page
from gpuvigil.formats.metrics.rows import name_of, read_row
from tests.support.command import GPUVIGIL
from tests.support.waiting import eventually


def pss_mib(*pids):
    """Memory, with each shared page split among those who share it."""
    rollups = (Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids)
    return sum(int(re.search(r"^Pss: +(\d+)", it, re.MULTILINE)[1]) for it in rollups) / 1024


class Agent:
    def __init__(self, machine, *args, address="127.0.0.1:0", env=None, prefix=()):
        self.machine, self.state = machine, machine.root / "state"
        self._log = machine.root / "agent.log"
        self._env = os.environ | machine.env | (env or {})
        self._arguments = [
            f"--host-root={machine.root}",
            f"--state-dir={self.state}",
            f"--kernel-log={machine.kernel_log}",
            *("--collect-interval=200", "--deadline=5s"),
            *map(str, args),
        ]
        self.target, self._prefix = address, prefix
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
        if "PYTEST_CURRENT_TEST" in os.environ:
            print(self.log[-5000:])
        assert "Traceback" not in self.log

    def start(self):
        """Start it. It uses the same port as before, if it has run before."""
        with self._log.open("w") as log:
            command = [GPUVIGIL, "agent", f"--address={self.target}", *self._arguments]
            self.process = subprocess.Popen([*self._prefix, *command], stderr=log, env=self._env)
        eventually(lambda: "serving on" in self.log or self.process.poll() is not None)
        assert self.process.poll() is None, self.log
        self.url, self.target = re.search(r"serving on (\w+://([^\s\"]+))", self.log).groups()
        self.host, port = self.target.rsplit(":", 1)
        self.port = int(port)

    def reboot(self):
        self.stop()
        self.machine.reboot()
        self.start()

    def stop(self):
        self.process.terminate()
        return self.process.wait(30)

    @property
    def log(self):
        return self._log.read_text()

    def workers(self):
        pid = self.process.pid
        return [*map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())]

    def request(self, path, headers=None, method="GET", tls=None):
        if tls:
            connection = http.client.HTTPSConnection(self.target, timeout=60, context=tls)
        else:
            connection = http.client.HTTPConnection(self.target, timeout=60)
        with closing(connection):
            connection.request(method, path, headers=headers or {})
            response = connection.getresponse()
            response.body = response.read()
            return response

    def text(self):
        return self.request("/metrics").body.decode()

    def gpus(self):
        """Return the GPUs on the page, by index."""
        return {int(it.index): it for it in read_page(self.text().encode()).gpus.values()}

    def rows(self, name):
        rows = (read_row(line) for line in self.text().splitlines() if name_of(line) == name)
        return [(labels, float(value)) for labels, value in rows]

    def own(self, name, **labels):
        rows = self.rows(f"gpuvigil_agent_{name}")
        return next((value for found, value in rows if labels.items() <= found.items()), None)

    def report(self):
        return json.loads(self.request("/v1/report").body)

    def driver(self):
        return self.report()["driver"]["state"]

    def healths(self):
        return [gpu["health"] for gpu in self.report()["gpus"]]

    def faults(self):
        return [fault for fault in self.report()["faults"] if not fault.get("over")]

    def ready(self, gpus=None):
        count = len(self.machine.uuids) if gpus is None else gpus
        eventually(lambda: self.driver() == "ready" and len(self.gpus()) == count)
        return self

    def sample(self, more=2):
        """Wait until the agent must have seen all that has happened so far."""
        goal = self.own("samples_total") + more
        eventually(lambda: self.own("samples_total") >= goal)
