"""Renders a page as dcgm-exporter 4.8.2 does: six decimals, and nothing escaped."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from gpuvigil.core.model.scrape import LAST_XID
from gpuvigil.sim.gpu import SimGpu

_COUNTERS = ("ENERGY_CONSUMPTION", "_COUNTER", "_ROWS", "_TOTAL")


def render_page(gpus: Iterable[SimGpu], collection: int) -> bytes:
    families = defaultdict[str, list[str]](list)
    for gpu in gpus:
        values = gpu.read(collection)
        for labels in _label_sets(gpu):
            for name, value in values.items():
                extra = f',err_code="{value}",err_msg="Unknown Error"' if name == LAST_XID else ""
                number = f"{value:f}" if isinstance(value, float) else value
                families[name].append(f"{name}{{{labels}{extra}}} {number}\n")
    return "".join(
        f"# HELP {name} The field {name}, as the simulation has it.\n"
        f"# TYPE {name} {'counter' if name.endswith(_COUNTERS) else 'gauge'}\n{''.join(rows)}"
        for name, rows in families.items()
    ).encode()


def _label_sets(gpu: SimGpu) -> Iterator[str]:
    identity = (
        f'gpu="{gpu.index}",UUID="{gpu.uuid}",pci_bus_id="0000{gpu.pci.upper()}.0",'
        f'device="nvidia{gpu.index}",modelName="{gpu.model}"'
    )
    host = f',Hostname="{gpu.host}",DCGM_FI_DRIVER_VERSION="580.105.08"'
    instances = [f',GPU_I_PROFILE="1g.10gb",GPU_I_ID="{7 + n}"' for n in range(gpu.mig_instances)]
    pods = [f',container="main",namespace="ml",pod="{pod}"' for pod in gpu.pods]
    for instance in instances or [""]:
        for pod in pods or [""]:
            yield identity + instance + host + pod
