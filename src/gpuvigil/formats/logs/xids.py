"""Loads NVIDIA's Xid catalogue for Ampere and newer, as of October 2025. The names are ours."""

from gpuvigil.core.health.xid_policy import Action, Entry
from gpuvigil.formats.tables import packaged_rows


def catalogue() -> dict[int, Entry]:
    rows = packaged_rows("xids.csv")
    return {int(row["code"]): Entry(row["name"], Action(row["action"])) for row in rows}
