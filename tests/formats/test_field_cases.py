"""Inputs drawn from public reports. They are kept beside the repository."""

import io
import json
from concurrent.futures import ThreadPoolExecutor

from gpuvigil.core.monitoring.causes import LogPattern
from gpuvigil.formats.logs.dcgm_log import hostengine_log_match
from gpuvigil.platforms.targets import TargetDefaults, TargetList, target_inventory
from tests.support.command import audit, gpuvigil

FATAL_XIDS = {
    "a-talos": (79, "0000:41:00"),
    "a-journal-verbose": (95, "0000:18:00"),
    "a-journal-json": (119, "0000:3a:00"),
    "a-journal-short-iso": (79, "0000:9a:00"),
    "a-rfc5424": (79, "0000:ba:00"),
    "a-dmesg-x": (119, "0000:07:00"),
    "a-loki-logcli": (79, "0000:47:00"),
    "a-cloudwatch-tail": (95, "0000:10:00"),
    "a-grep-r": (79, "0000:87:00"),
    "a-cat-n": (79, "0000:19:00"),
    "a-dmesg-json": (79, "0000:19:00"),
    "a-journal-japanese": (79, "0000:19:00"),
    "c-gpu-is-lost": (79, None),
    "c-uvm-reboot": (None, None),
    "c-fallen-journal-json": (79, "0000:b3:00"),
    "h-aer-fatal": (None, "0000:03:00"),
    "k-xid94-drain-reset": (94, "0000:65:00"),
}
OTHER_FATAL = ("b-rminit-repeats", "k-sxid20034", "guard-k-xid149-sub25")
PAGES = {
    "e-text-value": (1, {"page-rejected"}),
    "e-label-twice": (1, {"page-rejected"}),
    "e-type-label": (1, {"page-rejected"}),
    "f-recovery-reset": (1, {"xid"}),
    "g-all-zero": (1, {"value-wrong"}),
    "g-temperature": (0, {"value-impossible"}),
    "g-utilisation": (0, {"value-impossible"}),
    "j-mig-no-fb": (0, {"mig-memory-missing"}),
    "l-blank-after-119": (1, {"gpu-missing"}),
}


def each(paths, run):
    with ThreadPoolExecutor(4) as threads:
        return zip((path.stem for path in paths), threads.map(run, paths), strict=True)


def test_kernel_logs(cases):
    logs = [*cases.glob("field/*.log")]
    assert {*FATAL_XIDS, *OTHER_FATAL} < {path.stem for path in logs}
    for name, result in each(logs, lambda path: gpuvigil("xid", "--format=json", path)):
        assert result.code == (name in FATAL_XIDS or name in OTHER_FATAL), name
        events = json.loads(result.out)["events"]
        fatal = [(it.get("xid"), it["pci"]) for it in events if it["fatal"]]
        assert name not in FATAL_XIDS or fatal == [FATAL_XIDS[name]], name
        assert events or name.startswith("trap-"), name


def test_pages(cases):
    pages = [it for it in cases.glob("field/*.prom") if it.stem != "i-sbe-storm"]
    assert PAGES.keys() < {path.stem for path in pages}
    for name, result in each(pages, audit):
        codes = {it["code"] for node in result.nodes.values() for it in node["findings"]}
        codes -= {"count-unknown", "xid-seen"}
        assert (result.code, codes) == PAGES.get(name, (0, set())), name


def test_hostengine_logs(cases):
    stopped, well = (cases / f"field/{it}l-hostengine.txt" for it in ("", "trap-"))
    assert hostengine_log_match(stopped.read_text(), "it").pattern is LogPattern.STOPPED_AFTER_XID
    assert hostengine_log_match(well.read_text(), "it") is None


def test_target_lists(cases):
    def listed(name):
        source = TargetList(name, (cases / "targets" / name).read_bytes())
        inventory, _ = target_inventory([], [source], TargetDefaults(), io.BytesIO())
        return {node.name: node.expected for node in inventory.nodes}

    assert listed("count-as-decimal.csv") == listed("total-row.csv") == {"gpu-01": 8}
    assert listed("one-column-header.csv") == {"gpu-01": None}
    assert listed("host-range.txt") == {f"gpu0{it}": 8 for it in range(1, 5)}
