"""What Slurm prints, and what a login node shows of its cluster."""

from contextlib import suppress

from fuzz.target import received, target, typed
from gpuvigil.core.errors import InputError
from gpuvigil.formats.metrics import host_label as host_labels
from gpuvigil.formats.resolv import pod_domain
from gpuvigil.formats.slurm.drain_reason import read_reason, write_reason
from gpuvigil.formats.slurm.gres import read_gres
from gpuvigil.formats.slurm.host_list import expanded, folded
from gpuvigil.formats.slurm.jobs import gres_indexes, jobs_between
from gpuvigil.formats.slurm.nodes import read_nodes


@target(
    "NodeName=a1 Arch=x86_64\n   Gres=gpu:h100:8(S:0-1)\n   NodeAddr=127.0.0.2 NodeHostName=a\n"
    "   OS=Linux 6.1 #1 SMP\n   State=IDLE*+DRAIN\n   Reason=fan [root@2026-12-25T10:00:00]\n"
    '          and more\n   Comment={"node":"b"}\n\nNodeName=a2 Gres=(null) InstanceId=c\n'
)
def slurm_nodes(data):
    """No record reaches into the next."""
    nodes = read_nodes(received(data))
    followed = read_nodes(f"{received(data)}\nNodeName=last State=DOWN\n")
    assert followed.pop("last").state == {"DOWN"}
    assert followed == {name: node for name, node in nodes.items() if name != "last"}
    return nodes


@target("gpu:h100:8(S:0-1,4),shard:1K", "gpu:1g.10gb:7,mps:100,gpu")
def gres(data):
    """Other resources change nothing."""
    found = read_gres(received(data))
    assert read_gres(f"nic:2,{received(data)}") == found
    return found.has_gpus


@target(
    "12 11_1 1 1800000000\n13 13 N/A Unknown\n",
    "JobId=12 TresPerNode=gres:gpu:3\n     Nodes=a[1-2] CPU_IDs=0 Mem=1 GRES=gpu:3(IDX:0,2-3)\n",
)
def slurm_jobs(data):
    """A later start never adds a job."""
    jobs, indexes = jobs_between(received(data), 0, 3e9), gres_indexes(received(data), "a1")
    assert jobs_between(received(data), 2e9, 3e9).keys() <= jobs.keys()
    assert len(indexes or ()) <= 1000
    return jobs or indexes


@target("gpu[01-04,07],login1", "r[1-2]n[8-10].test")
def host_list(data):
    with suppress(InputError):
        names = expanded(typed(data))
        assert 0 < len(names) <= 20_000
        folded(names[:100])
        return names


@target(
    "gpuvigil: xid 79 at 0000:18:00 and 1 more (v1 watch id=f1 gpu=GPU-a boot=b load=1)",
    "gpuvigil: driver-hung (v1 healthcheck) : Not responding",
)
def drain_reason(data):
    """What is written for a drain that we have read is still ours, and fits Slurm's accounting."""
    if drain := read_reason(received(data)):
        written = write_reason(drain.author, [drain.fault])
        again = read_reason(written).fault
        assert (again.code, again.pci) == (drain.fault.code, drain.fault.pci)
        assert len(written) <= 255
    return drain


@target('# HELP a\nDCGM_FI_DEV_GPU_TEMP{UUID="GPU-a",Hostname="a"} 41\n')
def host_label(data):
    label = host_labels.host_label(received(data))
    assert len(label) <= 253
    return label


@target("nameserver 127.0.0.1\nsearch a.test # old\nsearch team.svc.cluster.local ; new\n")
def resolv(data):
    domain = pod_domain(received(data))
    assert domain is None or domain.split() == [domain]
    return domain
