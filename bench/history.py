"""A query over a history that is as full as it can be: the command, beside its own `--help`."""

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
            turns = [
                [cost_of([*command, it, f"-o{folder}/out"]).wall for it in ("--help", option)]
                for _ in range(5)
            ]
            assert "train-" in Path(folder, "out").read_text()
            start, whole = (1000 * statistics.median(it) for it in zip(*turns, strict=True))
            print(f"  {whole:.0f} ms in all, of which {start:.0f} ms are the program's start")
            yield Goal(f"ms for the query with {option}", whole - start, at_most=1000)
