"""The whole command, from its start to its exit, over a history that is as full as it can be."""

import statistics
import sys
import tempfile
import time
from pathlib import Path

from bench.measure import Goal, cost_of
from tests.support.history import full_history


def run():
    with tempfile.TemporaryDirectory() as folder:
        for name, data in full_history(time.time()).items():
            Path(folder, name).write_bytes(data)
        command = [sys.executable, "-m", "gpuvigil", "history", f"--state-dir={folder}"]
        for option in ("--format=table", "--format=json", "--format=csv", "--workload=team-7/*"):
            costs = [cost_of([*command, option, f"-o{folder}/out"]) for _ in range(5)]
            assert "train-" in Path(folder, "out").read_text()
            milliseconds = 1000 * statistics.median(it.wall for it in costs)
            yield Goal(f"ms for {option}", milliseconds, at_most=1000)
