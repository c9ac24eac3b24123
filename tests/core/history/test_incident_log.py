import asyncio

from gpuvigil.core.history.incident import Action, GpuFacts, Incident
from gpuvigil.core.history.incident_log import MOST_CLOSED, IncidentLog
from gpuvigil.core.model.ledger import DAY
from gpuvigil.sim.platform import MemoryStore
from gpuvigil.storage.history_json import load_history
from gpuvigil.storage.ledger_json import MAX_BYTES
from tests.support.history import full_history


def happen(log, node, code, kind, start):
    log.note_found(Incident(node, code, kind, start, "evidence"), 0)
    log.end_others(node, [], lambda _: "it is gone", start + 10)
    log.trim()


def test_a_flapping_finding_becomes_one_incident():
    log = IncidentLog()
    for minute in range(1000):
        happen(log, "a", "exporter-down", "monitoring", 60 * minute)
    happen(log, "a", "exporter-down", "monitoring", 2 * DAY)
    assert [it.times for it in log.incidents.values()] == [1, 1, 998, 1]


def test_findings_never_push_the_faults_out():
    log = IncidentLog(limit=100)
    for number in range(30):
        happen(log, f"n{number}", "xid", "gpu", number)
    log.note_found(Incident("open", "exporter-down", "monitoring", 0, "evidence"), 0)
    for number in range(100, 2000):
        happen(log, f"n{number}", "exporter-down", "monitoring", number)
    kept = [*log.incidents.values()]
    assert (sum(it.kind == "gpu" for it in kept), len(log.open_on("open"))) == (30, 1)
    assert 100 <= len(kept) <= 301
    oldest = min(it.end for it in kept if it.end and it.kind != "gpu")
    assert (log.removed_until, log.faults_removed_until) == (oldest - 1, 0)


def test_past_the_limit_the_oldest_faults_go():
    log = IncidentLog(limit=100)
    for number in range(301):
        happen(log, f"n{number}", "xid", "gpu", number)
    assert [it.start for it in log.incidents.values()] == [*range(201, 301)]
    assert log.faults_removed_until == 210


def test_a_gpu_keeps_its_incident_when_its_uuid_becomes_known_but_not_when_it_is_replaced():
    log = IncidentLog()
    for uuid in ("", "GPU-1", "", "GPU-2"):
        log.note_found(
            Incident("a", "gpu-lost", "gpu", 0, "lost", GpuFacts(uuid, pci="0000:18:00")), 0
        )
    assert [it.gpu.uuid for it in log.open_on("a")] == ["GPU-1", "GPU-2"]


def test_a_taint_is_about_its_gpu_and_a_cordon_about_all():
    log = IncidentLog()
    for number in (1, 10):
        gpu = GpuFacts(f"GPU-{number}", dra_device=f"gpu-{number}")
        log.note_found(Incident("a", "xid", "gpu", 0, "XID 79", gpu), 0)
    log.note_action("a", Action(1, "taint", "tainted gpu-10: XID 79"))
    log.note_action("a", Action(2, "cordon", "cordoned: GPU-1"))
    actions = [[each.action for each in it.actions] for it in log.open_on("a")]
    assert actions == [["cordon"], ["taint", "cordon"]]


def test_a_full_history_fits_in_its_config_maps():
    documents = full_history(1.8e9)
    history = asyncio.run(load_history(MemoryStore(documents=documents), 1.8e9))
    assert len(history.incidents) > MOST_CLOSED
    assert history.head.timeline.watched[0][0] == history.head.complete_since
    assert max(map(len, documents.values())) <= MAX_BYTES
