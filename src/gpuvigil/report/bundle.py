"""Builds the archive of `gpuvigil bundle`, with a summary as its first file."""

import io
import re
import tarfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from gpuvigil import __version__
from gpuvigil.core.history.incident import GpuFacts
from gpuvigil.formats.credentials import without_credentials
from gpuvigil.formats.text import printable
from gpuvigil.report.times import stamp

_UNKNOWN = "unknown"


@dataclass
class Bundle:
    node: str
    time: float
    versions: dict[str, str] = field(default_factory=dict)
    gpus: Sequence[GpuFacts] = ()
    problems: list[str] = field(default_factory=list)
    """What is wrong now."""
    history: str = ""
    files: dict[str, str] = field(default_factory=dict)
    missing: dict[str, str] = field(default_factory=dict)
    """Why each part could not be collected."""


def archive(bundle: Bundle, secrets: Sequence[str]) -> bytes:
    data, folder = io.BytesIO(), f"gpuvigil-{_file_name(bundle.node)}"
    files = {_file_name(name): text for name, text in bundle.files.items()}
    summary = "".join(f"{printable(line)}\n" for line in _summary(bundle, [*files]))
    with tarfile.open(fileobj=data, mode="w:gz") as tar:
        for name, text in {"SUMMARY.txt": summary, **files}.items():
            content = without_credentials(text, secrets).encode(errors="replace")
            member = tarfile.TarInfo(f"{folder}/{name}")
            member.size, member.mtime = len(content), int(bundle.time)
            tar.addfile(member, io.BytesIO(content))
    return data.getvalue()


def _file_name(text: str) -> str:
    return re.sub(r"[^\w.-]+|\.\.+", "-", text, flags=re.ASCII).strip(".")[:100]


def _summary(bundle: Bundle, files: Sequence[str]) -> Iterator[str]:
    yield f"GPU evidence for {bundle.node}"
    yield f"Collected at {stamp(bundle.time)} by gpuvigil {__version__}."
    gpus = (
        f"GPU {it.index or '?'}: {it.model or _UNKNOWN}, serial {it.serial or _UNKNOWN}, "
        f"{it.uuid or 'UUID unknown'}, PCI {it.pci or _UNKNOWN}"
        for it in bundle.gpus
    )
    sections = {
        "Wrong now": bundle.problems or ["Nothing, in the parts that were collected."],
        "GPUs": [*gpus] or [_UNKNOWN],
        "Versions": [f"{name}: {it or _UNKNOWN}" for name, it in bundle.versions.items()],
        "Not collected": [
            *(f"{name}: {why}" for name, why in bundle.missing.items()),
            "nvidia-bug-report.log.gz: NVIDIA asks for it too. Run nvidia-bug-report.sh on the "
            "node, before a reboot if you can.",
        ],
        "History": bundle.history.splitlines() or [_UNKNOWN],
        "Files": files,
    }
    for title, lines in sections.items():
        yield from ("", title, *(f"  {it}".rstrip() for it in lines))
    yield ""
    yield "Credentials were removed. The names of hosts, pods and jobs were not."
