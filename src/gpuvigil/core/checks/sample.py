"""One sample of a node's hardware, from our agent or from an exporter's page."""

import re
from collections.abc import Mapping
from functools import lru_cache

from msgspec import Struct

from gpuvigil.core.model.check_report import PartName

_CARD = re.compile(
    r"\b(?:PCIe|NVL|RTX|GeForce|TITAN|Quadro|[LAT](?:2|4|10|16|20|30|40)[GS]?)\b", re.I
)


class Part(Struct, frozen=True):
    """A GPU, a network port or an NVSwitch. A value that could not be read is left out."""

    key: str
    """A GPU's UUID, or else the slot."""
    label: str
    slot: str
    model: str
    values: Mapping[str, float]
    is_mig: bool = False

    @property
    def name(self) -> PartName:
        return PartName(self.label, self.slot, "" if self.key == self.slot else self.key)

    @property
    def is_card(self) -> bool:
        """Whether it is a PCIe card. A card has no NVSwitch, and may have no NVLink bridge."""
        return _is_card(self.model)


class NodeSample(Struct, frozen=True):
    time: float
    """Seconds on a monotonic clock."""
    gpus: tuple[Part, ...]
    expected: int = 0
    """How many GPUs the node has, with those that did not answer."""
    driver: str = ""
    vbios: str = ""
    ports: tuple[Part, ...] | None = None
    """None if they could not be listed."""
    hidden_nics: frozenset[str] = frozenset()
    """The PCI addresses of NICs that a pod or a virtual machine may hold, so we do not see them."""
    switches: tuple[Part, ...] = ()
    boot: str = ""
    load: str = ""
    """Changes when the driver is loaded again."""
    uptime: float | None = None
    is_repeat: bool = False
    """The exporter has not collected again since the last sample."""

    @property
    def parts(self) -> tuple[Part, ...]:
        return self.gpus + (self.ports or ()) + self.switches

    @property
    def has_all_gpus(self) -> bool:
        return len(self.gpus) >= max(self.expected, 1)

    def siblings(self, part: Part, signal: str) -> list[float]:
        """Return this signal of the node's other parts of the same model."""
        others = (it for it in self.parts if it.model == part.model and it is not part)
        return [it.values[signal] for it in others if signal in it.values]

    def lacks_siblings(self, gpu: Part, signal: str) -> bool:
        """Whether a comparison with its siblings could miss a difference now."""
        others = (it for it in self.parts if it.model == gpu.model)
        return not self.has_all_gpus or any(signal not in it.values for it in others)


@lru_cache(maxsize=64)
def _is_card(model: str) -> bool:
    return bool(_CARD.search(model))
