"""The one way in which messages name a GPU, and in which commands accept one."""

from msgspec import Struct

from gpuvigil.core.text import slot_of


class GpuName(Struct, frozen=True):
    """An empty string means unknown. `pci` has no function, as in the kernel log."""

    index: str = ""
    uuid: str = ""
    pci: str = ""
    dra_device: str = ""

    def __str__(self) -> str:
        pci, device = self.pci and f"PCI {self.pci}", self.dra_device
        others = ", ".join(filter(None, (self.uuid, pci, device and f"DRA device {device}")))
        gpu = f"GPU {self.index}" if self.index else "the GPU"
        return f"{gpu} ({others})" if others else gpu

    def matches(self, text: str) -> bool:
        """Return whether the text is this GPU's index, UUID, PCI address or DRA device."""
        text, uuid = text.strip().lower(), self.uuid.lower()
        names = (self.index, uuid, uuid.removeprefix("gpu-"), self.dra_device)
        address = slot_of(f"0:{text}" if text.count(":") == 1 else text)
        return bool(text) and (text in names or address == self.pci != "")
