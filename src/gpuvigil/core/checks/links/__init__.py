"""The checks of PCIe, NVLink, the NVSwitch fabric and network ports."""
