"""What the kernel, DCGM and nvidia-smi print."""

from fuzz.target import in_pieces, received, target
from gpuvigil.core.health.xid_policy import XidPolicy
from gpuvigil.core.model.agent_report import DriverState
from gpuvigil.formats.logs.dcgm_log import exporter_log_match, hostengine_log_match
from gpuvigil.formats.logs.kernel_log import LogReader
from gpuvigil.formats.logs.xids import catalogue
from gpuvigil.formats.smi import read_listing

POLICY = XidPolicy(catalogue())


@target(
    "4,812,99,-;NVRM: Xid (PCI:0000:3b:00 GPU-I:02): 48, pid=7, name=train, An ECC error\n",
    "[ 12.5] NVRM: Xid (PCI:0000:3b:00): 79, pid=1, GPU has fallen off the bus.\n"
    "[ 12.6] NVRM: GPU 0000:3b:00.0: GPU has fallen off the bus.\n"
    "[ 99.0] NVRM: loading NVIDIA UNIX Open Kernel Module\n",
    "Dec 25 10:00:00 a kernel: NVRM: The NVIDIA GPU 0000:3b:00.0\n NVRM: (PCI ID: 10de:2330)\n"
    " NVRM: fallen off the bus\n<4>kernel: NVRM: GPU 0000:3b:00.0: RmInitAdapter failed!\n",
    "> a.log:3:[1.0] nvidia-nvswitch0: SXid (PCI:0000:07:00.0): 12028, Nonfatal, Link 3\n",
    '2026-01-01T00:00:00Z {job="dmesg"} NVRM: x: GPU lost from the bus [NV_ERR_GPU_IS_LOST]\n',
    "a: kern: err: [1.0]: nvidia 0000:3b:00.0: AER: can't recover (no error_detected callback)\n",
    "<4>1 2026-01-01T00:00:00Z a kernel - - - NVRM: uvm encountered global fatal error 0x60\n",
    "_TRANSPORT=kernel\nMESSAGE=NVRM: Xid (PCI:0000:3b:00): 94, RST: No, D-RST: Yes\n\n",
    '{"_TRANSPORT":"kernel","MESSAGE":"NVRM: Xid (0000:3b:00): 154, from 0x0 (None) to 0x1 (R)"}\n',
)
def kernel_log(data):
    """Where a read ends makes no difference, and the policy can judge every record."""
    for pasted in (False, True):
        whole, piecewise = LogReader(pasted), LogReader(pasted)
        records = whole.feed(data) + whole.finish()
        found = [it for piece in in_pieces(data) for it in piecewise.feed(piece)]
        assert records == found + piecewise.finish()
    return [POLICY.judge_record(record) for record in records]


@target(
    "ERROR Cannot load NVML; DCGM will proceed\nDriver/library version mismatch\n",
    'msg="Not collecting GPU metrics; NVML doesn\'t exist on this system"\n',
    'msg="Registry built successfully" collector_count=1\n',
)
def dcgm_log(data):
    """The exporter's log never proves more than the same words in the hostengine's own."""
    log = received(data)
    own = hostengine_log_match(log, "it")
    assert own or not exporter_log_match(log, "it", same_engine=True)
    assert not own or "\n" not in own.quote
    return own


@target("GPU 0: NVIDIA H100 (UUID: GPU-a)\n  MIG 1g.10gb Device 0: (UUID: MIG-b)\n")
def smi(data):
    tally = read_listing(received(data), len(data) % 20)
    assert (tally.state is DriverState.READY) == bool(tally.gpus)
    assert tally.gpus <= data.count(b"(UUID: GPU-")
    assert "\n" not in tally.detail
    return tally.gpus
