"""Runs the targets, and says how much fuzzing each really got."""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import click

from fuzz.targets import TARGETS

WORK = Path(".fuzz")
LONGEST_INPUT = 8192


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(TARGETS)), metavar="[TARGET]...")
@click.option("--seconds", default=600, show_default=True, help="Of CPU, for each target.")
@click.option("--jobs", default=2, show_default=True, help="Targets at a time.")
def main(names, seconds, jobs):
    """Exits 1 if an input breaks a parser. Inputs and logs are kept in .fuzz/."""
    os.nice(19)
    print(f"{'Target':18}{'Executions':>12}{'CPU s':>7}  Found", flush=True)
    with ThreadPoolExecutor(jobs) as pool:
        passed = list(pool.map(partial(fuzz, seconds=seconds), names or TARGETS))
    sys.exit(not all(passed))


def fuzz(name, seconds):
    folder = WORK / name
    options = {
        "max_len": LONGEST_INPUT,
        "len_control": 10,
        "dict": write_dictionary(folder, TARGETS[name].seeds),
        "artifact_prefix": f"{folder}/",
        "print_final_stats": 1,
    }
    corpus = write_corpus(folder, TARGETS[name].seeds)
    command = [sys.executable, "-m", "fuzz.engine", name, str(seconds), corpus]
    command += [f"-{option}={value}" for option, value in options.items()]
    log = folder / "log"
    with log.open("wb") as output, subprocess.Popen(command, stdout=output, stderr=output) as child:
        _, status, usage = os.wait4(child.pid, 0)
    counted = re.search(rb"number_of_executed_units: (\d+)", log.read_bytes())
    executions, cpu = int(counted[1]) if counted else 0, usage.ru_utime + usage.ru_stime
    passed = status == 0 and executions > 0
    found = "nothing" if passed else f"a failure: see {log}"
    print(f"{name:18}{executions:12,}{cpu:7.0f}  {found}", flush=True)
    return passed


def write_corpus(folder, seeds):
    corpus = folder / "corpus"
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds):
        (corpus / f"seed-{number}").write_bytes(seed)
    return corpus


def write_dictionary(folder, seeds):
    """Coverage shows nothing inside a regex or msgspec, so the fuzzer is handed words to try."""
    words = {word for seed in seeds for word in re.findall(rb"\w{1,40}|\W{1,4}", seed)}
    # Digits, blanks and capitals that are not ASCII's, and numbers and nesting past every limit.
    words |= {char.encode() for char in "\u0663\xb2\xa0\x85\u2028\u017f\u0130\ufeff"}
    words |= {b"9" * 60, b"1e999", b"[" * 60, rb"\ud800"}
    lines = ("".join(f"\\x{byte:02x}" for byte in word) for word in sorted(words))
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "dictionary"
    path.write_text("".join(f'"{line}"\n' for line in lines))
    return path


if __name__ == "__main__":
    main()
