"""Reads `healthcheck.toml`, the health check's settings. It is a stored format."""

import os
import socket
import tomllib
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from gpuvigil.clients.files import read_text
from gpuvigil.config.agent import FaultConfig
from gpuvigil.config.host import HostConfig, default_state_dir
from gpuvigil.config.policy import PolicyConfig
from gpuvigil.config.repair import RepairConfig
from gpuvigil.core.checks.past import CheckTimes
from gpuvigil.core.errors import InputError
from gpuvigil.core.model.agent_report import Xid
from gpuvigil.core.remediation.quarantine import QuarantineConfig
from gpuvigil.core.text import span
from gpuvigil.formats.address import EXPORTER_PORT
from gpuvigil.formats.duration import parse_duration
from gpuvigil.formats.text import BLANKS

VERSION = 1
VARIABLE = "GPUVIGIL_HEALTHCHECK_SETTINGS"
DEFAULT_FILE = Path("/etc/gpuvigil/healthcheck.toml")
_LONGEST_DEADLINE = 30.0


class Seconds(float):
    """A number of seconds that is written as a duration, such as "5m"."""


class HealthcheckConfig(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    version: int = VERSION
    drain: bool = False
    require_gpus: bool = False
    repair: bool = False
    max_quarantine_percent: Annotated[float, Meta(gt=0, le=100)] | None = None
    hold: Seconds = Seconds(QuarantineConfig().hold)
    deadline: Seconds = Seconds(20)
    hung_after: Seconds = Seconds(FaultConfig().hung_after)
    link_grace: Seconds = Seconds(CheckTimes().link_grace)
    error_window: Seconds = Seconds(CheckTimes().error_window)

    policy: Path | None = None
    fatal_xids: frozenset[Xid] = frozenset()
    harmless_xids: frozenset[Xid] = frozenset()
    strict_xids: bool = False

    scontrol: str = "scontrol"
    slurm_conf: Path | None = None
    state_dir: Path = msgspec.field(default_factory=lambda: default_state_dir({}))
    kernel_log: Path = FaultConfig().kernel_log
    host_root: Path = HostConfig().host_root
    driver_root: Path | None = None

    exporter: str = f"127.0.0.1:{EXPORTER_PORT}"
    collect_interval: Seconds | None = None
    exporter_unit: str = RepairConfig().exporter_unit
    hostengine_unit: str = RepairConfig().hostengine_unit
    restart_command: str = ""

    def __post_init__(self) -> None:
        if not 0 < self.deadline <= _LONGEST_DEADLINE:
            raise ValueError(
                f"`deadline` is more than 0 and at most {span(_LONGEST_DEADLINE)}, since Slurm "
                "kills a health check after 60s"
            )
        if not self.error_window:
            raise ValueError("`error_window` must be more than 0")
        if both := self.fatal_xids & self.harmless_xids:
            raise ValueError(f"XID {min(both)} is in both `fatal_xids` and `harmless_xids`")

    @property
    def policy_config(self) -> PolicyConfig:
        fatal, harmless = (tuple(map(str, it)) for it in (self.fatal_xids, self.harmless_xids))
        return PolicyConfig(
            self.policy, fatal, harmless, self.strict_xids, self.max_quarantine_percent
        )

    @property
    def check_times(self) -> CheckTimes:
        return CheckTimes(float(self.link_grace), float(self.error_window))

    @property
    def repair_config(self) -> RepairConfig:
        return RepairConfig(
            self.repair,
            restart_command=self.restart_command,
            exporter_unit=self.exporter_unit,
            hostengine_unit=self.hostengine_unit,
        )


def load_settings() -> HealthcheckConfig:
    """Load the settings. With no file, the check only reports. Raises InputError."""
    named = os.environ.get(VARIABLE)
    path = Path(named or DEFAULT_FILE)
    return read_settings(path) if named or path.exists() else HealthcheckConfig()


def read_settings(path: Path) -> HealthcheckConfig:
    # Text that is pasted from a web page has no-break spaces.
    text = "\n".join(it.strip(BLANKS) for it in read_text(path).replace("\xa0", " ").splitlines())
    try:
        table = tomllib.loads(text)
        if (version := table.get("version", VERSION)) != VERSION:
            raise InputError(f"{path} has version {version!r}, and this release reads {VERSION}")
        return msgspec.convert(table, HealthcheckConfig, dec_hook=_converted)
    # tomllib also raises other errors, for a number or a nesting past Python's limits.
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise InputError(f"{path}: {str(error).replace('`$.', '`')}") from None


def own_name() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname().partition(".")[0]


def _converted(kind: type, value: Any) -> Seconds | Path:
    if kind is Seconds:
        try:
            return Seconds(parse_duration(str(value)))
        except InputError as error:
            raise ValueError(str(error)) from None
    if not (isinstance(value, str) and value.startswith("/") and "\0" not in value):
        raise ValueError(f"{value!r} is not an absolute path")
    return Path(value)
