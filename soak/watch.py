"""Runs the watch under test, and starts it again after each kill."""

import asyncio
import json
import time
from contextlib import suppress
from http.client import HTTPException

from bench.watch import mib
from gpuvigil.core.model.findings import Code
from tests.support.watcher import Watcher


class _Process(Watcher):
    _read = 0

    def new_lines(self):
        with self._out.open("rb") as out:
            out.seek(self._read)
            lines = [line for line in out if line.endswith(b"\n")]
        self._read += sum(map(len, lines))
        return lines


class Watch:
    """Passes its findings and reports to `Truth`."""

    def __init__(self, arguments, truth, log):
        self.peaks = []
        """The peak memory of each process, in MiB."""
        self._arguments = arguments
        self._truth = truth
        self._log = log
        self._process = None
        self._states, self._asked_at = {}, 0.0
        self._checks = {}

    async def start(self):
        """Returns once it serves."""
        process = _Process(*self._arguments)
        try:
            await asyncio.to_thread(process.get, "/report")
        finally:
            self._process = process

    def kill(self):
        if not self._process:
            return
        with self._process as process:
            try:
                self._read_events()
                self.peaks.append(mib(process.process, "VmHWM"))
            finally:
                self._process = None
                self._log(process.log)

    def says_ok(self, node, since):
        return self._asked_at > since and self._states.get(node) == "ok"

    def checks_of(self, node, since):
        """Return the checks that a report after `since` finds wrong, or None if there is none."""
        return self._checks.get(node) if self._asked_at > since else None

    async def follow_events(self):
        while True:
            if self._process:
                self._read_events()
            await asyncio.sleep(0.05)

    async def follow_reports(self, interval):
        while True:
            # It may be killed while it answers.
            with suppress(OSError, HTTPException):
                if process := self._process:
                    asked_at = time.monotonic()
                    nodes = json.loads(await asyncio.to_thread(process.get, "/report"))["nodes"]
                    self._states, self._asked_at = (
                        {it["name"]: it["state"] for it in nodes},
                        asked_at,
                    )
                    self._checks = {
                        it["name"]: {each["check"] for each in it["checks"]} for it in nodes
                    }
                    self._truth.note_states(self._states, asked_at)
            await asyncio.sleep(interval)

    def _read_events(self):
        assert self._process.process.poll() is None, f"the watch has died:\n{self._process.log}"
        for line in self._process.new_lines():
            self._log(line.decode().rstrip())
            if (event := json.loads(line))["event"] == "raised":
                if event["code"] in tuple(Code):
                    self._truth.note_finding(event["node"], Code(event["code"]))
                else:
                    self._truth.note_check(event["node"], event["code"])
