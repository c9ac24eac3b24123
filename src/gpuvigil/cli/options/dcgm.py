"""dcgm-exporter's flags and variables, so that the agent can take its place unchanged."""

from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from gpuvigil.cli.command import Command
from gpuvigil.cli.options.shared import Decorator, several
from gpuvigil.cli.options.value_types import Address, Duration

_NO_DCGM = "the agent uses no DCGM"
_ONLY_A_LABEL = f"{_NO_DCGM}, and takes only the host label from it, unless -k is given"
_NO_API = "the agent holds no cluster credentials"
_BY_ITSELF = "the agent does that by itself"
_NOT_HERE = "the agent does not have this feature"
# The flags, the variable, whether it is a switch, and why it has no effect.
_WITHOUT_EFFECT = (
    ("-r --remote-hostengine-info", "DCGM_REMOTE_HOSTENGINE_INFO", False, _ONLY_A_LABEL),
    ("-s --switch-devices", "*_OTHER_DEVICES_STR", False, _NO_DCGM),
    ("-p --cpu-devices", "*_CPU_DEVICES_STR", False, _NO_DCGM),
    ("--fake-gpus", "*_USE_FAKE_GPUS", True, _NO_DCGM),
    ("--enable-dcgm-log", "*_ENABLE_DCGM_LOG", True, _NO_DCGM),
    ("--dcgm-log-level", "*_DCGM_LOG_LEVEL", False, _NO_DCGM),
    ("--disable-startup-validate", "DISABLE_STARTUP_VALIDATE", True, _NO_DCGM),
    ("--watch-max-keep-age", "*_WATCH_MAX_KEEP_AGE", False, _NO_DCGM),
    ("--watch-max-keep-samples", "*_WATCH_MAX_KEEP_SAMPLES", False, _NO_DCGM),
    ("-m --configmap-data", "*_CONFIGMAP_DATA", False, f"{_NO_API}: mount it and give -f"),
    ("--kubernetes-enable-pod-labels", "*_KUBERNETES_ENABLE_POD_LABELS", True, _NO_API),
    ("--kubernetes-enable-pod-uid", "*_KUBERNETES_ENABLE_POD_UID", True, _NO_API),
    (
        "--kubernetes-pod-label-allowlist-regex",
        "*_KUBERNETES_POD_LABEL_ALLOWLIST_REGEX",
        False,
        _NO_API,
    ),
    ("--kubernetes-gpu-id-type", "*_KUBERNETES_GPU_ID_TYPE", False, "both kinds of id are known"),
    ("--enable-gpu-bind-unbind-watch", "*_ENABLE_GPU_BIND_UNBIND_WATCH", True, _BY_ITSELF),
    ("--gpu-bind-unbind-poll-interval", "*_GPU_BIND_UNBIND_POLL_INTERVAL", False, _BY_ITSELF),
    ("--enable-exporter-metrics", "*_ENABLE_EXPORTER_METRICS", True, _BY_ITSELF),
    ("--max-concurrent-scrapes", "*_MAX_CONCURRENT_SCRAPES", False, "no scrape waits for another"),
    ("--config-file", "*_CONFIG_FILE", False, "give its settings as flags or variables"),
    ("--container-labels", "*_CONTAINER_LABELS", True, _NOT_HERE),
    ("--container-runtime-socket", "DCGM_CONTAINER_RUNTIME_SOCKET", False, _NOT_HERE),
    ("--enable-pprof", "*_ENABLE_PPROF", True, _NOT_HERE),
    ("--dump-enabled", "*_DUMP_ENABLED", True, _NOT_HERE),
    ("--dump-directory", "*_DUMP_DIRECTORY", False, _NOT_HERE),
    ("--dump-retention", "*_DUMP_RETENTION", False, _NOT_HERE),
    ("--dump-compression", "*_DUMP_COMPRESSION", True, _NOT_HERE),
)


class DcgmCommand(Command):
    """Parses flags as Go does, and passes `warnings` about those that have no effect."""

    def invoke(self, ctx: click.Context) -> Any:
        ctx.params["warnings"] = warnings = []
        for flags, variable, _, why in _WITHOUT_EFFECT:
            name, source = _name(flags), ctx.get_parameter_source(_name(flags))
            value = ctx.params[name] if name in self._defaults else ctx.params.pop(name)
            if value and source is not ParameterSource.DEFAULT:
                typed = source is ParameterSource.COMMANDLINE
                given = flags.split()[-1] if typed else variable.replace("*", "DCGM_EXPORTER")
                warnings.append(f"{given} has no effect: {why}")
        return super().invoke(ctx)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # Go takes one dash or two before any flag, and `=` after a short one.
        long_names = {
            flag.lstrip("-"): max(it.opts, key=len) for it in self.params for flag in it.opts
        }

        def respelled(word: str) -> str:
            name, equals, value = word.partition("=")
            known = name.startswith("-") and long_names.get(name.lstrip("-"))
            return f"{known}{equals}{value}" if known else word

        return super().parse_args(ctx, [*map(respelled, args)])


class _Milliseconds(Duration):
    name = "milliseconds"

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        bare = isinstance(value, str) and value.strip().isdecimal()
        return super().convert(f"{value.strip()}ms" if bare else value, param, ctx)


def _name(flags: str) -> str:
    return flags.split()[-1].lstrip("-").replace("-", "_")


def _option(flags: str, variable: str, **settings: Any) -> Decorator:
    variables = [f"GPUVIGIL_AGENT_{_name(flags).upper()}", variable.replace("*", "DCGM_EXPORTER")]
    return click.option(*flags.split(), _name(flags), envvar=variables, **settings)


def _switch(flags: str, variable: str, **settings: Any) -> Decorator:
    """It also takes a value, as in `--kubernetes=false`."""
    with_value = {"type": bool, "is_flag": False, "flag_value": True, "default": False}
    return _option(flags, variable, metavar="", show_default=False, **with_value, **settings)


dcgm_options = several(
    _option("-a --address", "*_LISTEN", type=Address(), help="Where to listen."),
    _option(
        "-c --collect-interval",
        "*_INTERVAL",
        type=_Milliseconds(),
        help="Time between samples.",
    ),
    _option(
        "-f --collectors",
        "*_COLLECTORS",
        type=click.Path(path_type=Path),
        help="The counters file. If the default file is missing, its fields are built in.",
    ),
    _option("-d --devices", "*_DEVICES_STR", help="Which GPUs: f, g, i, g+i or as g:0,2-4."),
    _switch("-n --no-hostname", "*_NO_HOSTNAME", help="Leave the host label out."),
    _switch("-o --use-old-namespace", "*_USE_OLD_NAMESPACE", help="Use the label names of 1.x."),
    _switch(
        "--rbmn --replace-blanks-in-model-name",
        "*_REPLACE_BLANKS_IN_MODEL_NAME",
        help="Replace blanks in the model name with dashes.",
    ),
    _switch("-k --kubernetes", "*_KUBERNETES", help="Add pod labels, from the kubelet."),
    _switch("--kubernetes-virtual-gpus", "KUBERNETES_VIRTUAL_GPUS", help="One row for each pod."),
    _switch("--kubernetes-enable-dra", "KUBERNETES_ENABLE_DRA", help="Pod labels for DRA too."),
    _option(
        "--pod-resources-kubelet-socket",
        "DCGM_POD_RESOURCES_KUBELET_SOCKET",
        type=click.Path(path_type=Path),
    ),
    _option(
        "--nvidia-resource-names",
        "NVIDIA_RESOURCE_NAMES",
        multiple=True,
        metavar="NAMES",
        help="More resource names that are GPUs.",
    ),
    _option(
        "--hpc-job-mapping-dir",
        "DCGM_HPC_JOB_MAPPING_DIR",
        metavar="FOLDER",
        help="Add hpc_job labels from the files in this folder.",
    ),
    _option(
        "-x --xid-count-window-size",
        "*_XID_COUNT_WINDOW_SIZE",
        type=_Milliseconds(),
    ),
    _option(
        "--clock-events-count-window-size",
        "*_CLOCK_EVENTS_COUNT_WINDOW_SIZE",
        type=_Milliseconds(),
    ),
    _option("--web-config-file", "*_WEB_CONFIG_FILE", metavar="FILE", help="TLS and basic auth."),
    _switch("--web-systemd-socket", "*_SYSTEMD_SOCKET", help="Listen on systemd's socket."),
    _option(
        "--web-read-timeout",
        "*_WEB_READ_TIMEOUT",
        type=Duration(),
    ),
    _option(
        "--web-write-timeout",
        "*_WEB_WRITE_TIMEOUT",
        type=Duration(),
    ),
    _switch("--debug", "*_DEBUG", help="Log more."),
    _option(
        "--log-format",
        "*_LOG_FORMAT",
        type=click.Choice(["text", "json"]),
    ),
    *(
        (_switch if is_switch else _option)(flags, variable, hidden=True)
        for flags, variable, is_switch, _ in _WITHOUT_EFFECT
    ),
)
