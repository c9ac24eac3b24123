"""Finds the jobs that have GPUs on a node."""

from collections.abc import Sequence

from gpuvigil.clients.command import run_program
from gpuvigil.core.errors import PlatformError
from gpuvigil.core.history.incident import Incident
from gpuvigil.core.history.workloads import ScheduledWorkload
from gpuvigil.formats.slurm.jobs import SQUEUE_FORMAT, gres_indexes, jobs_between
from gpuvigil.platforms.slurm.scontrol import Scontrol, one_node

# Slurm's times have whole seconds, and come from the controller's clock.
_CLOCK_SLACK = 2.0


class SlurmWorkloads:
    def __init__(self, timeout: float) -> None:
        self._timeout, self._scontrol = timeout, Scontrol(timeout)

    async def workloads_on(self, node: str, since: float) -> list[ScheduledWorkload]:
        options = "--noheader", "--all", "--states=all", f"--format={SQUEUE_FORMAT}"
        squeue = ["squeue", *options, f"--nodelist={one_node(node)}"]
        jobs = await run_program(squeue, self._timeout, {"SLURM_TIME_FORMAT": "%s"})
        record = await self._scontrol.node(node)
        # With MIG, Slurm's indexes are not those of GPUs.
        has_whole_gpus = record and not record.gres.mig_devices
        found = []
        for number, name in jobs_between(jobs, since - _CLOCK_SLACK, since + _CLOCK_SLACK).items():
            if (indexes := await self._indexes(number, node)) is not None:
                indexes = indexes if has_whole_gpus else frozenset()
                gpus = record.gres.gpus if record else 0
                found.append(
                    ScheduledWorkload(
                        name,
                        job_id=number if number != name else "",
                        gres_indexes=indexes,
                        gres_count=gpus,
                    )
                )
        return found

    async def tell_owners(self, fault: Incident, scheduled: Sequence[ScheduledWorkload]) -> None:
        """Nothing to do: we change no job."""

    async def _indexes(self, number: str, node: str) -> frozenset[int] | None:
        try:
            text = await self._scontrol.run("--all", "--details", "show", "job", number)
        except PlatformError as error:
            if "Invalid job id" not in str(error):
                raise
            return frozenset()
        # The id of an array's last task shows every task of the array.
        records = (it for it in text.split("\n\n") if it.startswith(f"JobId={number} "))
        return gres_indexes(next(records, text), node)
