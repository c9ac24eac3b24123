"""`gpuvigil watch` as a process."""

import json
import os
import re
import subprocess
import tempfile
import urllib.request
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.support.command import GPUVIGIL
from tests.support.waiting import eventually


class Watcher:
    def __init__(self, *args, env=None, prefix=()):
        self._folder = tempfile.TemporaryDirectory()
        self._out, self._err = (Path(self._folder.name, name) for name in ("out", "err"))
        command = [GPUVIGIL, "watch", "--listen=127.0.0.1:0", "--interval=300ms", *map(str, args)]
        with self._out.open("w") as out, self._err.open("w") as err:
            self.process = subprocess.Popen(
                [*prefix, *command], stdout=out, stderr=err, env=os.environ | (env or {})
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        log = self.log
        if "PYTEST_CURRENT_TEST" in os.environ:
            print(self._out.read_text()[-5000:], log[-5000:])
        self._folder.cleanup()
        assert "Traceback" not in log

    def kill(self):
        self.process.kill()
        self.process.wait()

    @property
    def log(self):
        return self._err.read_text()

    def events(self, **match):
        lines = self._out.read_text().split("\n")[:-1]
        return [event for event in map(json.loads, lines) if match.items() <= event.items()]

    def wait_for(self, **match):
        eventually(lambda: self.events(**match) or self.process.poll() is not None, 90)
        return self.events(**match)[0]

    @property
    def url(self):
        return eventually(lambda: re.findall(r"serving on (\S+)", self.log))[-1]

    def get(self, path, headers=None):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        request = urllib.request.Request(self.url + path, headers=headers or {})
        with opener.open(request, timeout=60) as response:
            return response.read().decode()

    def states(self):
        return {node["name"]: node["state"] for node in json.loads(self.get("/report"))["nodes"]}

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.get("/metrics"))
        samples = (sample for family in families for sample in family.samples)
        wanted = f"gpuvigil_{name}", labels
        return next((it.value for it in samples if (it.name, it.labels) == wanted), None)

    def sweep(self, more):
        """Wait for this many further sweeps."""
        goal = self.metric("sweeps_total") + more
        eventually(lambda: self.metric("sweeps_total") >= goal, 120)
