"""Reads the host label of an exporter's page. It can be a pod's name, so it proves little."""

import re

from gpuvigil.formats.metrics.rows import read_row

_GPU_ROW = re.compile(r"^DCGM_FI_\w++\{.*+", re.MULTILINE)


def host_label(page: str) -> str:
    match = _GPU_ROW.search(page)
    labels = (row[0] if (row := read_row(match[0])) else {}) if match else {}
    return (labels.get("Hostname") or labels.get("hostname", ""))[:253]
