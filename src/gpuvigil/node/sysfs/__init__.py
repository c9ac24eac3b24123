"""Reads PCIe links and network ports from sysfs."""
