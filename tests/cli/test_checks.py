"""The checks as a user meets them: on a stock exporter's page, and in `gpuvigil checks`."""

import json
import re
from dataclasses import replace

import jsonschema
import pytest
import yaml

from gpuvigil.core.checks import signals as s
from gpuvigil.core.checks.registry import CHECKS, SIGNALS, fields_of
from gpuvigil.core.monitoring.value_ranges import GPU_TEMP
from gpuvigil.formats.metrics.counters import read_counters
from gpuvigil.formats.metrics.fields import all_names
from gpuvigil.sim.gpu import gpus_of
from gpuvigil.sim.page import render_page
from tests.support import virtual
from tests.support.command import ROOT, audit, gpuvigil


def gpus(name="a", changed=(3,), all_fields=True, **changes):
    healthy = [replace(it, has_check_fields=all_fields) for it in gpus_of(name)]
    return [replace(it, **changes) if it.index in changed else it for it in healthy]


def page(*args, **changes):
    return render_page(gpus(*args, **changes), 0)


def checks(result):
    return {
        name: sorted(it["check"] for it in node["checks"])
        for name, node in result.nodes.items()
        if node["checks"]
    }


def test_a_degraded_gpu_changes_the_exit_code_only_if_asked(tmp_path):
    sick = page(overrides=((GPU_TEMP, 97), (s.ECC_UNCORRECTED, 12), (s.REMAP_PENDING, 1)))
    result = audit("-", stdin=sick)
    (node,) = result.nodes.values()
    assert (result.code, node["state"]) == (0, "ok")
    assert {it["check"] for it in node["checks"]} >= {
        "thermal-slowdown",
        "ecc-uncorrectable",
        "reset-pending",
    }
    assert {(it["gpu"], it["severity"]) for it in node["checks"]} == {(gpus()[3].uuid, "degraded")}
    assert "1 GPU degraded" in result.report["headline"]
    assert audit("-", "--fail-on=degraded", stdin=sick).code == 1
    assert audit("-", "--fail-on=degraded", stdin=page()).code == 0
    table = gpuvigil("audit", "-", stdin=sick).out
    assert re.search(r"reset-pending  degraded, 1 node\n.* GPU 3 \(GPU-.*waits", table)
    assert "\nok " not in table


def test_the_policy_makes_a_check_a_fault_or_switches_it_off(tmp_path):
    (policy := tmp_path / "policy.yaml").write_text(
        "version: 1\nchecks:\n  pcie-width: {severity: failed}\n  reset-pending: {severity: off}\n"
        "  memory-failed: {severity: degraded}\n"
    )
    overrides = (s.PCIE_WIDTH, 4), (s.REMAP_PENDING, 1), ("DCGM_FI_DEV_ROW_REMAP_FAILURE", 1)
    result = audit("-", f"--policy={policy}", stdin=page(overrides=overrides))
    (node,) = result.nodes.values()
    assert (result.code, node["state"]) == (1, "faulty")
    assert {it["check"]: it["severity"] for it in node["checks"]} == {
        "pcie-width": "failed",
        "memory-failed": "degraded",
    }
    (fault,) = (it for it in node["findings"] if it["kind"] == "gpu")
    assert (fault["code"], fault["gpu"]) == ("check-failed", gpus()[3].uuid)
    assert re.search(
        r"pcie-width +failed.*nvlink-down +failed",
        gpuvigil("checks", f"--policy={policy}").out,
        re.DOTALL,
    )
    jsonschema.validate(
        yaml.safe_load(policy.read_text()), json.loads(gpuvigil("policy", "--schema").out)
    )


def test_saved_pages_are_compared_with_like_nodes(tmp_path):
    for name in "abcde":
        text = page(name, range(8), overrides=((s.PCIE_WIDTH, 8),) * (name == "a"))
        (tmp_path / name).write_bytes(
            text.replace(b"580.105.08", b"570.1") if name == "b" else text
        )
    result = audit(*(f"./{it}" for it in "abcde"))
    assert checks(result) == {"./a": ["pcie-width"] * 8, "./b": ["version-skew"]}


def test_a_default_page_says_what_was_not_judged_and_why():
    result = audit("-", stdin=page(all_fields=False))
    (node,) = result.nodes.values()
    judged = CHECKS.keys() - set(node["checks_skipped"])
    assert judged == {"memory-failed", "memory-worn", "slow-gpu"}
    lacking = result.report["fields_lacking"]
    assert lacking["pcie-width"] == [s.PCIE_WIDTH, s.PCIE_GEN]
    # These lack a second sample, like nodes or an agent, and no field.
    assert not {"pcie-errors", "version-skew", "nic-down"} & lacking.keys()
    assert "gpuvigil checks --counters" in gpuvigil("audit", "-", stdin=page(all_fields=False)).out


@pytest.mark.parametrize(
    "blank", ["2147483634", "9223372036854775794", "1.40737488355328e+14", "4294967295", "NaN"]
)
def test_a_sentinel_is_no_value(blank):
    fields = "|".join(
        fields_of(*(it for check in CHECKS.values() for it in check.needs if it != s.SM_CLOCK))
    )
    text = re.sub(rf"(?m)^((?:{fields})\{{.*\}}) .*", rf"\1 {blank}", page().decode())
    report = virtual.run(lambda now: text.encode()).node
    assert (report.checks.found, CHECKS.keys() - set(report.checks.skipped) <= {"slow-gpu"}) == (
        (),
        True,
    )


def test_rows_of_links_and_switches():
    rows = "".join(
        f'{s.NVLINK_STATE}{{nvlink="{link}",gpu_uuid="{gpu.uuid}",model_name="H100"}} '
        f"{0 if (gpu.index, link) == (5, 11) else 1 + link % 2}\n"
        for gpu in gpus()
        for link in range(18)
    )
    rows += 'DCGM_FI_DEV_SXID_FATAL_ERROR{nvswitch="0"} 0\n'
    rows += 'DCGM_FI_DEV_SXID_FATAL_ERROR{nvswitch="2"} 20034\n'
    (node,) = audit("-", stdin=page() + rows.encode()).nodes.values()
    assert [(it["check"], it["gpu"], it["evidence"]) for it in node["checks"]] == [
        ("nvlink-down", gpus()[5].uuid, "NVLink 11 is down; its 7 siblings have 18 up"),
        ("fabric", None, "NVSwitch 2: it reports the fatal SXid 20034"),
    ]
    assert node["state"] == "faulty"


def test_a_live_audit_sees_growth_and_ignores_a_spike():
    def exporter(now):
        first = ((s.CLOCK_EVENTS, 0x88), (s.SM_CLOCK, 86)) * (now < 30)
        return render_page(
            gpus(overrides=(*first, (s.PCIE_REPLAYS, 120 + 500 * (now // 30)))), int(now // 30)
        )

    assert [it.check for it in virtual.run(exporter).node.checks.found] == ["pcie-errors"]


def test_a_frozen_page_passes_no_check():
    assert virtual.run(lambda _: page()).node.checks.skipped == tuple(CHECKS)


def test_one_gpu_with_ecc_off_is_not_blind():
    lost = frozenset({s.ECC_CORRECTED, s.ECC_UNCORRECTED, s.REMAP_PENDING})
    (node,) = audit("-", stdin=page(overrides=((s.ECC_MODE, 0),), lost_fields=lost)).nodes.values()
    assert node["state"] == "ok"


def test_the_list_and_one_check():
    listed = json.loads(gpuvigil("checks", "--format=json").out)["checks"]
    assert [it["check"] for it in listed] == [*CHECKS]
    shown = gpuvigil("checks", "pcie-errors").out
    assert all(it in shown for it in ("degraded", s.PCIE_REPLAYS, s.AER_FATAL, "reseat"))
    wrong = gpuvigil("checks", "pcie-wdith")
    assert (wrong.code, "Did you mean pcie-width?" in wrong.err) == (2, True)


def test_the_manual_has_the_list():
    rows = re.findall(
        r"^\| `([a-z-]+)` \| (note|degraded|failed) \| (.*?) \|",
        (ROOT / "docs/checks.md").read_text(),
        re.MULTILINE,
    )
    assert rows == [(it.name, it.severity, it.when) for it in CHECKS.values()]


def test_the_counters_file_has_all_that_the_checks_read():
    text = gpuvigil("checks", "--counters=4.6.0-4.8.3").out
    assert text == (ROOT / "deploy/counters.csv").read_text()
    counters, warnings = read_counters(text)
    assert set(fields_of(*SIGNALS)) <= {it.name for it in counters} <= all_names()
    # dcgm-exporter does not start with any other number of columns.
    assert ({it.count(",") for it in text.splitlines() if it.startswith("DCGM")}, warnings) == (
        {2},
        [],
    )
    older = [gpuvigil("checks", f"--counters={it}").out for it in ("3.3.9", "4.5")]
    assert [(s.FABRIC_STATUS in it, s.NVLINK_STATE in it) for it in older] == [
        (False, False),
        (True, False),
    ]
    assert gpuvigil("checks", "--counters=new").code == 2
