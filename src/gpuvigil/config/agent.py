"""The settings of `gpuvigil agent`. Many have dcgm-exporter's names and defaults."""

from pathlib import Path
from typing import Literal

from msgspec import Struct

from gpuvigil.config.host import HostConfig
from gpuvigil.config.policy import PolicyConfig
from gpuvigil.core.checks.past import CheckTimes
from gpuvigil.core.monitoring.detection import DEFAULT_COLLECT_INTERVAL
from gpuvigil.formats.address import EXPORTER_PORT

DEFAULT_COUNTERS = Path("/etc/dcgm-exporter/default-counters.csv")


class FaultConfig(Struct, frozen=True):
    no_faults: bool = False
    kernel_log: Path = Path("/dev/kmsg")
    hung_after: float = 120.0
    check_times: CheckTimes = CheckTimes()
    policy: PolicyConfig = PolicyConfig()


class PageConfig(Struct, frozen=True):
    """What the metrics page shows."""

    collectors: Path = DEFAULT_COUNTERS
    devices: str = "f"
    host_label: Literal["Hostname", "hostname"] = "Hostname"
    no_hostname: bool = False
    remote_hostengine_info: str | None = None
    replace_blanks_in_model_name: bool = False
    xid_count_window_size: float = 300.0
    clock_events_count_window_size: float = 300.0


class WorkloadConfig(Struct, frozen=True):
    """Where the pod and job labels come from."""

    kubernetes: bool = False
    kubernetes_virtual_gpus: bool = False
    kubernetes_enable_dra: bool = False
    pod_resources_kubelet_socket: Path = Path("/var/lib/kubelet/pod-resources/kubelet.sock")
    nvidia_resource_names: tuple[str, ...] = ()
    use_old_namespace: bool = False
    hpc_job_mapping_dir: str | None = None


class WebConfig(Struct, frozen=True):
    address: tuple[str | None, int] = (None, EXPORTER_PORT)
    web_config_file: str | None = None
    web_systemd_socket: bool = False
    web_read_timeout: float = 10.0
    web_write_timeout: float = 30.0
    key_file: Path | None = None


class AgentConfig(Struct, frozen=True):
    collect_interval: float = DEFAULT_COLLECT_INTERVAL
    deadline: float = 10.0
    session: Literal["keep", "per-sample"] = "keep"
    debug: bool = False
    log_format: Literal["text", "json"] = "text"
    host: HostConfig = HostConfig()
    faults: FaultConfig = FaultConfig()
    page: PageConfig = PageConfig()
    workloads: WorkloadConfig = WorkloadConfig()
    web: WebConfig = WebConfig()
