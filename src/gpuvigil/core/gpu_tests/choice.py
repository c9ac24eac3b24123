"""Chooses the GPUs to test: those that were asked for, or those that this job was given."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from gpuvigil.core.errors import InputError
from gpuvigil.core.model.gpu_name import GpuName
from gpuvigil.core.text import listed


class Gpu(Struct, frozen=True):
    """A whole GPU, or one MIG instance."""

    name: GpuName
    """That of the whole GPU."""
    uuid: str
    model: str = ""
    minor: int | None = None
    why_not: str = ""
    """Why it must not be tested now."""
    is_lost: bool = False
    """It may have neither a UUID nor a minor then."""
    is_unreadable: bool = False

    @property
    def is_instance(self) -> bool:
        return self.uuid != self.name.uuid

    def matches(self, text: str) -> bool:
        return self.name.matches(text) or text.strip().lower() == self.uuid.lower() != ""


class NoChoiceError(Exception):
    """No GPU can be chosen safely. The message says why."""


def is_slurm_script(environ: Mapping[str, str]) -> bool:
    return environ.get("SLURM_SCRIPT_CONTEXT", "") in ("prolog_slurmd", "epilog_slurmd")


def is_job_without_gpus(environ: Mapping[str, str]) -> bool:
    return is_slurm_script(environ) and not environ.get("SLURM_JOB_GPUS")


def chosen(gpus: Sequence[Gpu], asked: Sequence[str], environ: Mapping[str, str]) -> list[Gpu]:
    """Raises InputError for a GPU that was asked for and is not here, and NoChoiceError."""
    if asked:
        if unknown := [it for it in asked if not any(gpu.matches(it) for gpu in gpus)]:
            names = listed([str(it.name) for it in gpus], 8)
            raise InputError(f"--gpu {unknown[0]} is not on this host, which has {names}")
        return [gpu for gpu in gpus if any(map(gpu.matches, asked))]
    visible = environ.get("CUDA_VISIBLE_DEVICES")
    if is_slurm_script(environ) and "-" not in (visible or ""):
        return _of_slurm_job(gpus, environ.get("SLURM_JOB_GPUS", "").split(","))
    if visible is None:
        return [*gpus]
    words = [it for it in map(str.strip, visible.split(",")) if it]
    # CUDA also takes the start of a UUID.
    starts = tuple(it for it in words if it.startswith(("GPU-", "MIG-")))
    is_one_gone = not all(any(it.uuid.startswith(start) for it in gpus) for start in starts)
    if found := [
        it
        for it in gpus
        if it.name.index in words or (it.uuid.startswith(starts) if it.uuid else is_one_gone)
    ]:
        return found
    raise NoChoiceError(f"CUDA_VISIBLE_DEVICES={visible} names none of this host's GPUs")


def _of_slurm_job(gpus: Sequence[Gpu], numbers: Sequence[str]) -> list[Gpu]:
    """A wrong guess would take the memory of another job's GPU."""
    by_index = [it for it in gpus if it.name.index in numbers]
    # If a GPU is lost, the others still show whether the two orders agree.
    by_file = [it for it in gpus if (str(it.minor) if it.uuid else it.name.index) in numbers]
    if by_index != by_file or len(by_index) != len(numbers) or any(it.is_instance for it in gpus):
        raise NoChoiceError(
            f"Slurm's numbers {','.join(numbers)} do not say which GPUs the job has: this node "
            "uses MIG, or its device files are not in NVML's order"
        )
    return by_index
