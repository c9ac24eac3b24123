"""`gpuvigil test`."""

import os
import signal

import click

from gpuvigil.app.gpu_tests.files import judge_files
from gpuvigil.app.gpu_tests.host import exercise_host
from gpuvigil.cli.command import Command
from gpuvigil.cli.options.shared import driver_root_option, host_root_option, state_dir_option
from gpuvigil.cli.options.value_types import Duration
from gpuvigil.config.gpu_test import TIMEOUTS, GpuTestConfig
from gpuvigil.core.gpu_tests.choice import is_slurm_script
from gpuvigil.core.gpu_tests.result import Outcome, Verdict, verdict_of
from gpuvigil.report.gpu_tests import progress, results_json, results_table
from gpuvigil.report.terminal import write_text

_EXIT_CODES = {Verdict.PASSED: 0, Verdict.FAILED: 1, Verdict.UNKNOWN: 3}


@click.command(
    cls=Command,
    settings=GpuTestConfig,
    short_help="Test this host's GPUs, or judge a tool's output.",
)
@click.argument("files", metavar="[FILE]...", nargs=-1)
@click.option(
    "--level",
    type=click.Choice([*TIMEOUTS]),
    help="`full` also runs nvbandwidth, nccl-tests and `dcgmi diag`, where they are installed.",
)
@click.option(
    "--gpu",
    multiple=True,
    metavar="GPU",
    help="An index, UUID or PCI address, or several.  [default: all that CUDA may use]",
)
@click.option("--timeout", type=Duration(), help="For the whole run.  [default: 2m; full: 30m]")
@click.option("--require-all", is_flag=True, help="Exit 3 if anything was skipped.")
@click.option("--format", type=click.Choice(["table", "json"]), default="table")
@host_root_option
@driver_root_option
@state_dir_option
def test(config: GpuTestConfig, files: tuple[str, ...], format: str) -> None:
    """Prove that each idle GPU can start CUDA, compute, keep data in memory and copy it.

    A GPU that has work is skipped. Nothing is reset or configured. This test has not yet run on a
    real GPU, only on a simulated driver.

    With FILEs, judge the saved output of `dcgmi diag -j`, nccl-tests or nvbandwidth instead, and
    compare the nodes. With -, read standard input.

    Exits 0 for passed, 1 for failed or slow, and 3 if nothing was tested or a test broke off. In
    Slurm's Prolog or Epilog, it tests the job's GPUs, and exits 1 only for a failure.
    """
    if files and (config.gpus or config.level != "quick"):
        raise click.UsageError("--gpu and --level are for this host's GPUs, and not for files")
    if files:
        results = judge_files(files)
    else:
        # The child processes must end too.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with progress() as show:
            results = exercise_host(config, show)
    verdict = verdict_of(results, config.require_all)
    write_text(
        (results_json if format == "json" else results_table)(results, verdict), format, None
    )
    has_failed = any(it.outcome is Outcome.FAILED for it in results)
    # Slurm drains a node for any other exit code than 0.
    code = int(has_failed) if is_slurm_script(os.environ) else _EXIT_CODES[verdict]
    click.get_current_context().exit(code)
