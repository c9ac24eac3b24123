"""Reads the data files that come with the package."""

import csv
from pathlib import Path


def packaged_text(name: str) -> str:
    # importlib.resources would cost the agent a megabyte.
    return Path(__file__).with_name("data").joinpath(name).read_text("ascii")


def packaged_rows(name: str) -> "csv.DictReader[str]":
    return csv.DictReader(packaged_text(name).splitlines())
