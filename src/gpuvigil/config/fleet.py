"""The settings of the commands that work on a fleet. Durations are seconds."""

from pathlib import Path
from typing import ClassVar, Literal

from msgspec import Struct, field

from gpuvigil.config.access import AccessConfig
from gpuvigil.config.host import HostConfig
from gpuvigil.config.policy import PolicyConfig
from gpuvigil.config.repair import RepairConfig
from gpuvigil.core.model.labels import Requirement
from gpuvigil.core.monitoring.detection import DetectionConfig
from gpuvigil.core.monitoring.report import AuditRequirements
from gpuvigil.core.remediation.machine import RemediationConfig
from gpuvigil.core.remediation.quarantine import QuarantineConfig
from gpuvigil.formats.address import EXPORTER_PORT

Command = Literal["audit", "watch", "repair", "status", "release", "history", "bundle", "remediate"]


class KubernetesConfig(Struct, frozen=True):
    kubeconfig: Path | None = None
    context: str | None = None
    namespace: str | None = None
    exporter_selector: str | None = None
    via: Literal["auto", "direct", "proxy"] = "auto"
    lease_duration: float = 15.0

    @property
    def names_a_cluster(self) -> bool:
        return any((self.kubeconfig, self.context, self.namespace, self.exporter_selector))


class SlurmConfig(Struct, frozen=True):
    exporter_url: str | None = None
    resolv_conf: Path | None = None


class PlatformConfig(Struct, frozen=True):
    """Which fleet to check."""

    name: str = field(name="platform", default="auto")
    targets: tuple[str, ...] = ()
    nodes: tuple[str, ...] = field(name="node", default=())
    """Only these nodes are checked. Empty means all."""
    selector: tuple[Requirement, ...] = ()
    fleet: str = ""
    """It gives the watch a ledger and a leader of its own."""
    expect_gpus: int | None = None
    kubernetes: KubernetesConfig = KubernetesConfig()
    slurm: SlurmConfig = SlurmConfig()

    @property
    def is_narrowed(self) -> bool:
        return bool(self.nodes or self.selector)


class ScrapeConfig(Struct, frozen=True):
    """How to reach the exporters and the agents."""

    exporter_port: int = EXPORTER_PORT
    agent_port: int | None = None
    concurrency: int = 128
    key_file: Path | None = None
    use_proxy: bool = False
    access: AccessConfig = AccessConfig()


class PrometheusConfig(AccessConfig, frozen=True):
    flag_prefix: ClassVar[str] = "prometheus_"

    url: str | None = field(name="", default=None)
    tenant: str | None = None
    tenant_header: str = "X-Scope-OrgID"
    max_age: float | None = None


class ListConfig(AccessConfig, frozen=True):
    """How to reach an http_sd server."""

    flag_prefix: ClassVar[str] = "list_"


class WatchConfig(Struct, frozen=True):
    interval: float = 15.0
    listen: tuple[str | None, int] = ("127.0.0.1", 9401)
    runbook_url: str | None = None
    notify: tuple[str, ...] = ()
    notify_file: Path | None = None
    history_token_file: Path | None = None


class Config(Struct, frozen=True):
    command: Command = "watch"
    platform: PlatformConfig = PlatformConfig()
    host: HostConfig = HostConfig()
    scrape: ScrapeConfig = ScrapeConfig()
    prometheus: PrometheusConfig = PrometheusConfig()
    lists: ListConfig = ListConfig()
    detection: DetectionConfig = DetectionConfig()
    requirements: AuditRequirements = AuditRequirements()
    watch: WatchConfig = WatchConfig()
    repair: RepairConfig = RepairConfig()
    quarantine: QuarantineConfig = QuarantineConfig()
    remediation: RemediationConfig = RemediationConfig()
    policy: PolicyConfig = PolicyConfig()

    @property
    def ledger_flags(self) -> tuple[str, ...]:
        """The flags with which `status` and `release` find the same ledger."""
        platform, cluster = self.platform, self.platform.kubernetes
        name = "local" if platform.targets else platform.name
        flags = {
            "platform": name in ("slurm", "local") and name,
            "kubeconfig": cluster.kubeconfig and cluster.kubeconfig.absolute(),
            "context": cluster.context,
            "namespace": cluster.namespace,
            "fleet": platform.fleet,
            "state-dir": self.host.state_dir and self.host.state_dir.absolute(),
        }
        return tuple(f"--{flag}={value}" for flag, value in flags.items() if value)
