"""The alert rules under promtool, and their queries and the dashboard's on a real Prometheus."""

import json
import re
import shutil
import signal
import subprocess
import urllib.request

import pytest
import yaml

from tests.support.command import GPUVIGIL, ROOT
from tests.support.prometheus import job, prometheus, query
from tests.support.waiting import eventually

RULES_FILE, CASES_FILE = ROOT / "deploy/alerts.yaml", ROOT / "tests/deploy/alert_cases.yaml"
TEXTS_FILE = CASES_FILE.with_name("alert_texts.yaml")
RULES = [it for group in yaml.safe_load(RULES_FILE.read_text())["groups"] for it in group["rules"]]
ALERTS = [it["alert"] for it in RULES if "alert" in it]
PROMTOOL = shutil.which("promtool") or ROOT / ".tools/debian/usr/bin/promtool"
SELECTOR = re.compile(r"gpuvigil[_:][\w:]+(?:\{[^}]*\})?")
# These have a row for a node only while it has the problem. The others always have rows.
TWINS = {
    "gpuvigil_node_finding": "gpuvigil_findings",
    "gpuvigil_node_refused": "gpuvigil_refusals_total",
    "gpuvigil_node_remediation": "gpuvigil_remediations",
}


@pytest.mark.parametrize("file", [CASES_FILE, TEXTS_FILE], ids=["firing", "texts"])
def test_promtool_passes_the_cases(file):
    done = subprocess.run([PROMTOOL, "test", "rules", file], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_cases_have_each_alert_both_firing_and_quiet():
    """Each check lists all that fires, so an alert is quiet wherever it is left out."""
    tests = yaml.safe_load(CASES_FILE.read_text())["tests"]
    checks = [str(it["exp_samples"]) for test in tests for it in test["promql_expr_test"]]
    for alert in ALERTS:
        assert {f'"{alert}"' in check for check in checks} == {True, False}, alert


def test_the_text_of_each_alert_is_checked():
    assert sorted(re.findall(r"alertname: (\w+)", TEXTS_FILE.read_text())) == sorted(ALERTS)


def test_each_alert_names_its_entry_in_the_runbook():
    runbook = (ROOT / "docs/alerts.md").read_text()
    assert sorted(re.findall(r"^### (\w+)$", runbook, re.MULTILINE)) == sorted(ALERTS)
    for rule in (it for it in RULES if "alert" in it):
        assert rule["annotations"]["runbook"] == f"docs/alerts.md#{rule['alert'].lower()}"
        entry = runbook.partition(f"### {rule['alert']}\n\n")[2].partition("\n")[0]
        assert entry.startswith(rule["labels"]["severity"].title())


@pytest.fixture
def demo_scraped(tmp_path):
    """The URL of a Prometheus that scrapes the demo's watch and evaluates the rules."""
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([GPUVIGIL, "demo", "--serve"], **pipes) as demo:
        try:
            target = next(it for it in demo.stderr if "serving on" in it).split("//")[1].strip()
            with prometheus(tmp_path, [job("demo", target)]) as (url, server):
                config = json.loads((file := tmp_path / "prometheus.yml").read_text())
                config["global"]["evaluation_interval"] = "1s"
                file.write_text(json.dumps(config | {"rule_files": [str(RULES_FILE)]}))
                server.send_signal(signal.SIGHUP)
                yield url
        finally:
            demo.kill()


@pytest.mark.slow
def test_every_query_has_data_from_the_demo(demo_scraped):
    def nodes(alert):
        rows = query(demo_scraped, f'ALERTS{{alertname="{alert}"}}')
        return sorted(row["metric"]["node"] for row in rows)

    eventually(lambda: nodes("GpuvigilNodeDark") == ["gpu-05", "gpu-07", "gpu-09"])
    eventually(lambda: nodes("GpuvigilGpuQuarantined") == ["gpu-12"])
    eventually(
        lambda: nodes("GpuvigilGpuDegraded") + nodes("GpuvigilNodeDegraded") == ["gpu-13", "gpu-14"]
    )
    eventually(lambda: nodes("GpuvigilRepairRefused") == ["gpu-09"])

    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    alerts = json.load(opener.open(f"{demo_scraped}/api/v1/alerts"))["data"]["alerts"]
    (text,) = (
        it["annotations"] for it in alerts if it["labels"]["alertname"] == "GpuvigilGpuQuarantined"
    )
    assert re.match(r"GPU \d \(GPU-.*: XID 119. Fix: reset .* status gpu-12", text["description"])
    page, anchor = text["runbook_url"].split("#")
    assert f'id="{anchor}"' in opener.open(page).read().decode()

    panels = json.loads((ROOT / "deploy/dashboard.json").read_text())["panels"]
    queries = {it["expr"].replace("$job", "demo") for panel in panels for it in panel["targets"]}
    # An alert that has no cause to fire returns nothing, so its selectors are asked one by one.
    for selector in {it for rule in RULES for it in SELECTOR.findall(rule["expr"])}:
        name, brace, matchers = selector.partition("{")
        twin = TWINS.get(name, name) + brace + matchers
        queries |= {name, f"{selector} or {twin}"}
    assert [it for it in queries if not query(demo_scraped, it)] == []
