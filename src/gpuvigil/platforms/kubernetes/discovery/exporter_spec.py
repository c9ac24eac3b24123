"""Reads an exporter's settings from its container's flags and variables."""

import re

from msgspec import Struct

from gpuvigil.formats.address import EXPORTER_PORT
from gpuvigil.formats.container_args import arguments_of, flag_in
from gpuvigil.formats.kubernetes.pods import Container

_ADDRESS = ("a", "address", "DCGM_EXPORTER_LISTEN")
_INTERVAL = ("c", "collect-interval", "DCGM_EXPORTER_INTERVAL")
_HOSTENGINE = ("r", "remote-hostengine-info", "DCGM_REMOTE_HOSTENGINE_INFO")
_WEB_CONFIG = ("web-config-file", "web-config-file", "DCGM_EXPORTER_WEB_CONFIG_FILE")
_DEVICES = ("d", "devices", "DCGM_EXPORTER_DEVICES_STR")


class ExporterSpec(Struct, frozen=True):
    port: int = EXPORTER_PORT
    scheme: str | None = None
    """The scheme of the kubelet's probes."""
    port_is_probed: bool = False
    collect_interval: float | None = None
    hostengine: str | None = None
    """The hostengine's address. None if it runs inside the exporter."""
    devices: str = "f"
    loopback_only: bool = False
    has_web_config: bool = False

    @property
    def is_restricted(self) -> bool:
        return not {"f", "g"} & set(self.devices.split("+"))

    @property
    def chosen_gpus(self) -> frozenset[int] | None:
        """The GPU indexes in a `--devices` value such as `g:0,2-4`. None for MIG instances."""
        if not re.fullmatch(r"g:\d{1,3}(-\d{1,3})?(,\d{1,3}(-\d{1,3})?)*", self.devices):
            return None
        ranges = [[*map(int, part.split("-"))] for part in self.devices[2:].split(",")]
        return frozenset(index for ends in ranges for index in range(ends[0], ends[-1] + 1))


def exporter_spec(container: Container) -> ExporterSpec:
    variables = {variable.name: variable.value for variable in container.env if variable.value}
    words = arguments_of("dcgm-exporter", (*container.command, *container.args))

    def setting(names: tuple[str, str, str]) -> str:
        text = flag_in(words, names[:2]) or variables.get(names[2], "")
        return re.sub(r"\$[({]?(\w+)[)}]?", lambda it: variables.get(it[1], it[0]), text).strip()

    named = {port.name: port.container_port for port in container.ports}
    listen = re.search(r":([0-9]{1,5})$", setting(_ADDRESS))
    port = int(listen[1]) if listen else named.get("metrics") or next(iter(named.values()), 0)
    port = port if 0 < port < 65536 else EXPORTER_PORT
    ready, live = container.readiness_probe, container.liveness_probe
    probed = ready.http_get or ready.tcp_socket
    web = ready.http_get or live.http_get
    interval = setting(_INTERVAL)
    return ExporterSpec(
        port,
        (web.scheme or "HTTP").lower() if web else None,
        probed is not None and named.get(str(probed.port), probed.port) == port,
        (int(interval) / 1000 or None) if re.fullmatch(r"[0-9]{1,9}", interval) else None,
        setting(_HOSTENGINE) or None,
        setting(_DEVICES) or "f",
        setting(_ADDRESS).startswith(("127.", "localhost:", "[::1]")),
        bool(setting(_WEB_CONFIG)),
    )
