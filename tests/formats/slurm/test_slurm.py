import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuvigil.core.errors import InputError
from gpuvigil.core.model.agent_report import Fault
from gpuvigil.core.model.findings import Code
from gpuvigil.core.model.inventory import State
from gpuvigil.formats.resolv import pod_domain
from gpuvigil.formats.slurm.drain_reason import Author, read_reason, write_reason
from gpuvigil.formats.slurm.gres import Gres, read_gres
from gpuvigil.formats.slurm.host_list import expanded, folded
from gpuvigil.formats.slurm.nodes import read_nodes, read_state
from gpuvigil.platforms.slurm.nodes import (
    NodeDefaults,
    has_reason_from_registration,
    node_of,
    others_reason,
    our_drain,
)

OURS = "gpuvigil: xid 79 at 0000:18:00 (v1 watch id=1a-2b gpu=GPU-1 boot=b-1 load=7)"
VERSION_2 = "gpuvigil: xid 79 @18:00 (v2 watch pci=0000:18:00 id=1a-2b gpu=GPU-1 boot=b-1 load=7)"


def record(*lines, state="IDLE", gres="gpu:8"):
    fields = ("NodeName=a Arch=x86_64", f"Gres={gres}", f"State={state} Weight=1", *lines)
    return read_nodes("scontrol: warning: old option\n" + "\n   ".join(fields) + "\n\n")["a"]


@pytest.mark.parametrize(
    ("text", "gres"),
    [
        ("gpu:8", Gres(8)),
        ("gpu", Gres(1)),
        ("gpu:a100", Gres(1)),
        ("gpu:4090:2", Gres(2)),
        ("gpu:MI300X:8,gpu:amd_instinct_mi250:4,gpu:pvc:6,gpu:l40s:1", Gres(1)),
        ("gpu:a100_amd:4,gpu:intel-h100:2", Gres(6)),
        ("gpu:nvidia_a100-pcie-40gb:2(S:0,2-3),gpu:tesla:1(S:1)", Gres(3)),
        ("gpu:h100:no_consume:4,nvme:1T,gpumem:80G", Gres(4)),
        ("gpu:2(S:0-1),mps:200,shard:h100:64(S:0-1)", Gres(2, is_shared=True)),
        ("gpu:a100:3,gpu:1g.5gb:7(S:0),gpu:nvidia_a100_3g.20gb:2", Gres(3, 9)),
        ("gpu:0", Gres()),
        ("(null)", Gres()),
    ],
)
def test_gres(text, gres):
    assert read_gres(text) == gres


def test_mig_devices_are_not_expected_as_gpus():
    node = node_of(record(gres="gpu:a100:3,gpu:1g.5gb:7"), NodeDefaults())
    assert (node.expected, node.higher_count.count) == (None, 4)
    assert node_of(record(gres="gpu:56"), NodeDefaults()).expected_may_be_shares


@pytest.mark.parametrize(
    ("state", "unavailable"),
    [
        ("MIXED+DRAIN+DYNAMIC_NORM", None),
        ("ALLOCATED+POWER_DOWN", None),
        ("IDLE+CLOUD+POWERED_DOWN+NOT_RESPONDING", State.EXCLUDED),
        ("DOWN+CLOUD+POWERING_DOWN", State.EXCLUDED),
        ("FUTURE", State.EXCLUDED),
        ("idle~", State.EXCLUDED),
        ("MIXED+CLOUD+NOT_RESPONDING+POWERING_UP", State.PAUSED),
        ("DOWN+REBOOT_ISSUED", State.PAUSED),
        ("IDLE+NOT_RESPONDING", State.DOWN),
        ("DOWN*+DRAIN", State.DOWN),
    ],
)
def test_states(state, unavailable):
    node = node_of(record(state=state), NodeDefaults())
    assert (node.unavailable and node.unavailable.state, bool(node.source)) == (
        unavailable,
        not unavailable,
    )


def test_free_text_gives_no_fields():
    found = record(
        "NodeAddr=fd00::5 NodeHostName=b Version=25.11.0",
        "Reason=see InstanceId=x [ticket 4] [root@2026-01-02T03:04:05]",
        "       InstanceId=y",
        "Comment=InstanceId=z",
    )
    assert (found.reason, found.host) == ("see InstanceId=x [ticket 4] InstanceId=y", "")
    assert node_of(found, NodeDefaults()).source.url == "http://[fd00::5]:9400/metrics"


def test_slinky_and_soperator_name_the_kubernetes_node():
    assert record('Comment={"namespace":"slurm","podName":"w-0","node":"k1"}').host == "k1"
    assert record("Comment=rack 4", "InstanceId=k2 InstanceType=big").host == "k2"
    assert record('Comment={"a":' + "[" * 100_000).host == ""


def test_a_bad_address_is_a_finding_of_its_node():
    node = node_of(record("NodeAddr=a;b$(c)"), NodeDefaults())
    assert (node.source, node.findings[0].code) == (None, Code.NO_ACCESS)


def test_host_lists():
    assert expanded("a[08-10,3],b") == ["a3", "a08", "a09", "a10", "b"]
    assert expanded("r[1-2]n[1-2]") == ["r1n1", "r1n2", "r2n1", "r2n2"]
    assert expanded("gpu1[8-10]") == ["gpu18", "gpu19", "gpu110"]
    assert len(expanded(f"a{'9' * 60}[8-10]")) == 3
    assert folded(["6" * 110]) == "6" * 110
    assert folded(["a01", "a02", "a04"]) == "a[01-02,04]"
    for no_list in ("[::1]:9400", "@group", "a!b", "$(id)"):
        assert expanded(no_list) == [no_list]
    with pytest.raises(InputError, match="past the limit"):
        expanded("a[1-99999999999]")
    with pytest.raises(InputError, match="not a host list"):
        expanded("a[1-3-2]")


@pytest.mark.parametrize(
    ("text", "domain"),
    [
        ("search\tml.svc.k8s.example svc.k8s.example\r\n", "ml.svc.k8s.example"),
        ("# search a.svc.cluster.local\nsearch example # b.svc.cluster.local", None),
        ("search a.svc.cluster.local\nsearch example", None),
        ("search svc.example\n", None),
        ("", None),
    ],
)
def test_a_pod_is_known_by_its_search_domains(text, domain):
    assert pod_domain(text) == domain


def test_the_stored_reason():
    drain = read_reason(OURS)
    assert (drain.fault.xid, drain.fault.boot, drain.fault.load) == (79, "b-1", "7")
    assert write_reason(Author.WATCH, [drain.fault]) == VERSION_2
    assert read_reason(VERSION_2) == drain
    assert read_reason(f"{OURS} : reboot issued : Not responding").fault == drain.fault


@pytest.mark.parametrize(
    ("code", "xid", "pci", "shown"),
    [
        (Code.XID, 79, "0000:3b:00", "xid 79 @3b"),
        (Code.XID, 119, "0000:3b:00", "xid 119@3b"),
        (Code.XID, 119, "0018:01:00", "xid 119@18"),
        (Code.XID, None, "0000:3b:00", "fault @3b:"),
        (Code.MEMORY_FAILED, None, "0000:3b:00", "memory @3b"),
        (Code.GPU_LOST, None, "0000:3b:00", "lost @3b:0"),
        (Code.DRIVER_HUNG, None, "", "GPU hung ("),
    ],
)
def test_what_sinfo_shows_names_the_fault_and_the_gpu(code, xid, pci, shown):
    reason = write_reason(Author.WATCH, [Fault("a", code, "", 0, pci=pci, xid=xid)])
    again = read_reason(reason).fault
    assert (reason[:20], again.code, again.xid, again.pci) == (f"gpuvigil: {shown}", code, xid, pci)


def test_the_cases_from_other_versions_of_slurm(cases):
    found = {it.stem: read_nodes(it.read_text())["gpu01"] for it in cases.glob("slurm/*.txt")}
    assert [name for name, it in found.items() if others_reason(it)] == ["invalid-reg-after"]
    assert has_reason_from_registration(found["invalid-reg-after"])
    assert read_reason(found["resume-timeout"].reason).fault.xid == 79


@pytest.mark.parametrize(
    "reason",
    [
        f"{OURS} ticket 4",
        f"NHC: {OURS}",
        OURS.replace("v1", "v3"),
        f"{OURS} : reboot it on Monday",
        "gpuvigil: by hand",
    ],
)
def test_an_edited_or_later_reason_is_not_ours(reason):
    found = record(f"Reason={reason} [root@2026-01-02T03:04:05]", state="IDLE+DRAIN")
    assert our_drain(found) is None
    assert others_reason(found)


@given(st.text() | st.text("a-", min_size=30), st.integers(0, 10**9 - 1), st.integers(1, 1024))
def test_any_fault_gives_a_short_reason_that_reads_back(text, xid, count):
    fault = Fault(text, Code.MEMORY_FAILED, "[node_problem]", 0, text, text, xid, text, text)
    reason = write_reason(Author.HEALTHCHECK, [fault] * count)
    assert read_reason(reason).fault.xid == xid
    assert len(reason.encode()) <= 255
    assert "[" not in reason


def test_real_resolv_confs(samples):
    assert {it.stem: pod_domain(it.read_text()) for it in (samples / "resolv").iterdir()} == {
        "gke-pod": "team-a.svc.cluster.local",
        "eks-pod": "default.svc.cluster.local",
        "ec2-host": None,
    }


def test_real_scontrol_records(samples):
    drained, slinky = (
        read_nodes((samples / f"slurm/scontrol-node-{name}.txt").read_text())
        for name in ("drained-gres-low", "slinky-gres-null")
    )
    assert drained["gpu-node-1"].gres == Gres(1)
    assert others_reason(drained["gpu-node-1"]).endswith("lower than configured (0 < 1)")
    assert (slinky["slinky-0"].gres, slinky["slinky-0"].address) == (Gres(), "192.0.2.10")


def test_real_sinfo_columns(samples):
    lines = (samples / "slurm/sinfo-all-pipe.txt").read_text().splitlines()
    head, *rows = ([cell.strip() for cell in line.split("|")] for line in lines)
    rows = [dict(zip(head, row, strict=False)) for row in rows]
    assert {
        name: (read_gres(row["GRES"]).gpus, read_state(row["STATE"]))
        for row in rows
        for name in expanded(row["NODELIST"])
    } == {
        "node0201": (8, {"DRAIN", "NOT_RESPONDING"}),
        "node1537": (8, {"ALLOCATED"}),
        "node4180": (2, {"ALLOCATED"}),
    }
    lines = (samples / "slurm/sinfo-gres-gresused.txt").read_text().splitlines()
    assert [read_gres(line.split("|")[1]).gpus for line in lines] == [8] * 4
