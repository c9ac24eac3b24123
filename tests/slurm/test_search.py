"""Matching the exporters behind a Service with nodes, where their names differ."""

import asyncio
from dataclasses import replace as replace_fields
from datetime import UTC, datetime

import pytest
from msgspec.structs import replace

from gpuvigil.clients.access import Access
from gpuvigil.clients.http import open_http
from gpuvigil.config.fleet import Config
from gpuvigil.core.model.agent_report import AgentUnreachable
from gpuvigil.core.model.findings import Code, Kind
from gpuvigil.core.model.inventory import Agent
from gpuvigil.core.monitoring.detection import DetectionConfig
from gpuvigil.core.monitoring.report import Verdict
from gpuvigil.fleet.audit import Audit
from gpuvigil.formats.slurm.gres import Gres
from gpuvigil.platforms.slurm.cluster import SlurmCluster
from gpuvigil.platforms.slurm.exporter_discovery import ExporterDiscovery
from gpuvigil.platforms.slurm.node_names import by_host_name
from gpuvigil.platforms.slurm.nodes import NodeDefaults
from gpuvigil.platforms.slurm.scontrol import is_slurm_host
from gpuvigil.sim.exporter import SimExporter, serving
from gpuvigil.sim.gpu import gpus_of
from gpuvigil.sim.service import service
from gpuvigil.sim.slurm import SimSlurm, idle_node
from tests.support.servers import closed_port

NODES = [idle_node(name, 2) for name in "abc"]


def exporter(label, gpus=2, **options):
    return SimExporter(label, gpus_of(label, gpus), 0.05, **options)


def pods(*counts):
    return [exporter(f"dcgm-exporter-{number}", gpus) for number, gpus in enumerate(counts)]


def searched(records, exporters, then, port=None, settle_time=0.0):
    async def run():
        async with (
            serving(exporters),
            service([it.address for it in exporters]) as url,
            open_http(30) as http,
        ):
            search = ExporterDiscovery(http, Access(), url, "a test", settle_time)
            settings = NodeDefaults(port=port or closed_port())
            return await then(SlurmCluster(http, Access(), SimSlurm(records), settings, search))

    return asyncio.run(run())


def audited(records, exporters, **options):
    async def audit(platform):
        run = Audit(platform, Config(detection=DetectionConfig(0.2, quick=True, settle_time=0.1)))
        await run.run()
        return run.report(datetime.now(UTC))

    return searched(records, exporters, audit, **options)


def problems(report):
    findings = (*report.findings, *(it for node in report.nodes for it in node.findings))
    return {it.code for it in findings if it.kind is not Kind.NOTE}


def test_pod_names_are_counted_by_their_gpus():
    report = audited(NODES, pods(2, 2, 2))
    assert (report.verdict, report.gpus.expected, report.gpus.exported) == (Verdict.OK, 6, 6)

    report = audited(NODES, pods(2, 2))
    assert (report.verdict, report.gpus.expected, report.gpus.exported) == (Verdict.UNKNOWN, 6, 4)
    assert report.findings[0].evidence.startswith("2 of 3 nodes seen; the exporters' host labels")


def test_one_label_on_all_pages_names_no_node():
    exporters = pods(2, 2, 2)
    for it in exporters:
        it.page = lambda now, page=it.page, name=it.name: page(now).replace(name.encode(), b"a")
    report = audited(NODES, exporters)
    assert (report.verdict, len(report.nodes)) == (Verdict.OK, 3)


def test_without_names_a_missing_gpu_still_shows():
    mixed = [idle_node("a", 2), idle_node("b", 4), idle_node("c", 4)]
    assert audited(mixed, pods(4, 2, 4)).verdict is Verdict.OK
    assert problems(audited(mixed, pods(4, 2, 2))) == {Code.GPU_MISSING}


def test_a_node_outside_slurm_does_not_stand_in():
    report = audited(NODES, [exporter("a"), exporter("b"), exporter("inference-1")])
    assert report.findings[0].evidence == "2 of 3 nodes seen; never seen: c"


def test_nor_does_the_exporter_of_a_node_that_is_down():
    records = [*NODES, replace(idle_node("d", 2), state=frozenset({"DOWN"}))]
    assert problems(audited(records, pods(2, 2, 2))) == {Code.SAMPLED_ONLY}
    for exporters in (pods(2, 2, 2, 2), [*map(exporter, "abc")]):
        report = audited(records, exporters)
        assert (problems(report), report.verdict) == (set(), Verdict.UNKNOWN)


def test_nor_does_one_that_was_reached_directly():
    port = closed_port()
    records = [replace(NODES[0], address="127.0.0.2"), *NODES[1:]]
    exporters = pods(2, 2, 2)
    exporters[0].address = ("127.0.0.2", port)
    assert problems(audited(records, exporters[:2], port=port)) == {Code.SAMPLED_ONLY}
    assert audited(records, exporters, port=port).verdict is Verdict.OK


def test_the_kubernetes_nodes_name_leads_to_slurms():
    records = [idle_node("worker-0", 2, "ip-10-0-0-1.ec2.internal"), idle_node("worker-1", 2, "k2")]
    report = audited(records, [exporter("k2", 1), exporter("ip-10-0-0-1.ec2.internal")])
    assert {it.name: it.state for it in report.nodes} == {"worker-0": "ok", "worker-1": "blind"}


def test_with_no_gres_every_node_is_looked_for():
    records = [replace(node, gres=Gres()) for node in NODES]
    report = audited(records, [*map(exporter, "abc")])
    assert (report.verdict, report.not_checked[0]) == (Verdict.OK, "counted")
    assert problems(audited(records, [*map(exporter, "ab")])) == {Code.SAMPLED_ONLY}


def test_an_empty_page_fails_even_with_every_node_seen():
    report = audited(NODES, [*map(exporter, "abc"), exporter("d", 0)])
    assert (report.verdict, problems(report)) == (Verdict.FAILING, {Code.EXPORTER_EMPTY})


def test_a_reload_is_no_failure():
    exporters = [exporter("a"), exporter("b"), exporter("c", empty_for=0.1)]
    assert audited(NODES, exporters, settle_time=0.2).verdict is Verdict.OK


def test_an_exporter_that_leaves_is_no_longer_proven():
    exporters = [*map(exporter, "abc")]

    async def scrape(platform):
        node = (await platform.inventory()).nodes[0]
        before = await platform.scrape(node)
        exporters[0].gpus = [replace_fields(gpu, host="other") for gpu in exporters[0].gpus]
        return (
            before,
            await platform.scrape(node),
            await platform.fetch_report(node, Agent("unused")),
        )

    before, after, word = searched(NODES, exporters, scrape)
    assert before.gpus.keys() == {gpu.uuid for gpu in gpus_of("a", 2)}
    assert after.code is Code.SAMPLED_ONLY
    assert isinstance(word, AgentUnreachable), "any node's agent could answer"


@pytest.mark.parametrize(("address", "signer"), [("a-ib", "a"), ("127.0.0.2", "127.0.0.2")])
def test_an_agent_signs_as_its_host_and_not_as_an_interface(address, signer):
    record = replace(NODES[0], address=address, hostname="a")
    assert by_host_name(Agent("unused", address), record).host == signer


@pytest.mark.parametrize(("config", "is_found"), [(None, True), ("there", True), ("gone", False)])
def test_slurm_is_detected_without_running_it(tmp_path, config, is_found):
    (tmp_path / "there").touch()
    environment = {"PATH": str(tmp_path)} | ({"SLURM_CONF": config} if config else {})
    assert not is_slurm_host(environment)
    (tmp_path / "scontrol").touch(0o755)
    assert is_slurm_host(environment) is is_found
