import csv
import gzip
import json
from pathlib import Path

import pytest

from gpuvigil.core.health.xid_policy import Severity, XidPolicy
from gpuvigil.formats.logs.kernel_log import LogReader
from gpuvigil.formats.logs.xids import catalogue
from tests.support.command import gpuvigil

XID = "NVRM: Xid (PCI:0000:3b:00): 79, pid=7, name=a, GPU has fallen off the bus."
FALLEN = (
    "[ 18.3] NVRM: The NVIDIA GPU 0000:b3:00.0\n"
    "        NVRM: (PCI ID: 10de:26b5) installed in this system has\n"
    "        NVRM: fallen off the bus and is not responding to commands.\n"
)
POLICY = XidPolicy(catalogue())


def events(*args, **options):
    result = gpuvigil("xid", "--format=json", *args, **options)
    found = json.loads(result.out)["events"]
    assert result.code == any(event["fatal"] for event in found)
    return [(name_of(it), it["pci"], it["fatal"]) for it in found]


def name_of(event):
    return f"sxid:{event['sxid']}" if "sxid" in event else event["xid"] or event["kind"]


def records(text):
    return LogReader().feed(f"{text}\n".encode())


@pytest.mark.parametrize(
    ("code", "text", "severity"),
    [
        *((code, "", Severity.HARMLESS) for code in (13, 31, 43, 45, 68, 109, 63, 94, 14)),
        *((code, "", Severity.FATAL) for code in (48, 62, 74, 79, 95, 119, 1, 151)),
        (162, "", Severity.NOTE),
        (182, "", Severity.UNSURE),
        (4242, "", Severity.UNSURE),
        (149, "NETIR_LINK_EVT  Fatal   XC0 i0", Severity.FATAL),
        (149, "NETIR_LINK_EVT  Fatal   XC0 i0 Link 03 (0x026065c6 0x0)", Severity.HARMLESS),
        (149, "NETIR_LINK_DOWN Fatal XC0 i0 Link 03 (0x06806011 0x0)", Severity.HARMLESS),
        (149, "NETIR_LINK_EVT  Fatal   XC0 i0 Link 03 (0x02a065c6 0x02600000)", Severity.FATAL),
        (149, "NETIR_MFDE_EVENT Fatal XC0 i0 Link 03 (0x02600246 0x1)", Severity.FATAL),
        (94, "Contained: SM (0x1). RST: Yes, D-RST: No", Severity.FATAL),
        (94, "Contained: L2 (0x1). RST: No, D-RST: Yes", Severity.FATAL),
        (94, "Contained: L2 (0x1). RST: No, D-RST: Yes\t1779900610250", Severity.FATAL),
        (94, "pid=1, name=RST: Yes, Contained: SM (0x1). RST: No, D-RST: No", Severity.HARMLESS),
        (145, "pid=1, name=a, Fatal XC0, RLW Nonfatal XC0 i0", Severity.HARMLESS),
        (154, "changed from 0x0 (None) to 0x2 (Node Reboot Required)", Severity.FATAL),
        (154, "changed from 0x1 (GPU Reset Required) to 0x0 (None)", Severity.NOTE),
        (154, "changed from 0x0 (None) to 0x3 (Drain P2P)", Severity.NOTE),
    ],
)
def test_the_policy(code, text, severity):
    assert POLICY.judge(code, text) is severity


NO_START = "NVRM: GPU 0000:5e:00.0: RmInitAdapter failed! (0x62:0x40:2168)"
LOST = "NVRM: GPU2 nvCheckOkFailedNoLog: Check failed: GPU lost from the bus [NV_ERR_GPU_IS_LOST]"
SWITCH = "nvidia-nvswitch1: SXid (PCI:0000:c4:00.0): 12020, "
AER = "0000:5e:00.0: PCIe Bus Error: severity=Uncorrectable ({}), type=Data Link Layer"
NOT_RECOVERED = "nvidia 0000:5e:00.0: AER: can't recover (no error_detected callback)"
ONCE, AGAIN = (("init-failed", "0000:5e:00", fatal) for fatal in (False, True))
PCIE_FATAL = ("pcie-fatal", "0000:5e:00", True)


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ([NO_START, NO_START], [ONCE, AGAIN]),
        ([NO_START, "NVRM: loading NVIDIA UNIX Kernel Module", NO_START], [ONCE, ONCE]),
        ([f"gpu-{host}: [ 1.5] {NO_START}" for host in "aba"], [ONCE, ONCE, AGAIN]),
        ([LOST] * 3, [(79, None, True)]),
        ([XID, LOST], [(79, "0000:3b:00", True)]),
        (
            ["NVRM: uvm encountered global fatal error 0x4e, requiring os reboot to recover."],
            [("uvm-fatal", None, True)],
        ),
        (
            [f"{SWITCH}Fatal, egress sequence ID error", f"{SWITCH}Severity 1 Engine instance 3"],
            [("sxid:12020", "0000:c4:00", True)],
        ),
        ([f"{SWITCH}Non-fatal, Link 3"], [("sxid:12020", "0000:c4:00", False)]),
        ([f"nvidia {AER.format('Fatal')}", NOT_RECOVERED], [PCIE_FATAL]),
        ([f"pcieport {AER.format('Fatal')}", NOT_RECOVERED], [PCIE_FATAL]),
        ([f"pcieport {AER.format('Non-Fatal')}", NOT_RECOVERED], []),
        ([f"mlx5_core {AER.format('Fatal')}"], []),
        ([XID.replace("0000:3b", "10000:3B")], [(79, "10000:3b:00", True)]),
    ],
)
def test_failures_and_their_look_alikes(lines, expected):
    assert events("-", stdin="\n".join(lines).encode()) == expected


def test_codes_and_overrides():
    assert events("79") == [(79, None, True)]
    assert events("94") == events("94", "--strict-xids", env={"ADDITIONAL_XIDS_TO_IGNORE": "94"})
    assert events("94", "--strict-xids") == events("94", "--fatal-xids=1,94") == [(94, None, True)]
    assert events("79", "--harmless-xids=79") == [(79, None, False)]
    assert "reboot the node" in gpuvigil("xid", "79").out
    assert "catalogue asks for a reset" in gpuvigil("xid", "109").out


@pytest.mark.parametrize(
    "save",
    [
        str.encode,
        lambda text: text.replace(" ", "\xa0").encode(),
        lambda text: gzip.compress(text.encode()),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.replace("\n", "\r").encode("utf-8-sig"),
        lambda text: b"\0" * 5000 + b"\n" + text.rstrip().encode(),
    ],
)
def test_a_log_as_people_save_it(save):
    found = events("-", stdin=save(f"{XID}\n{FALLEN}"))
    assert found == [(79, "0000:3b:00", True), (79, "0000:b3:00", True)]


@pytest.mark.parametrize(
    "complaint",
    [
        "gpu-2: dmesg: read kernel buffer failed: Operation not permitted",
        "pdsh@head: gpu-2: ssh exited with exit code 255",
        "grep: kern.log: binary file matches",
        "Binary file kern.log matches",
    ],
)
def test_a_tools_complaint_in_place_of_a_log(complaint):
    noise = "gpu-1: [ 1.2] eth0: link up\n" * 500
    result = gpuvigil("xid", "-", stdin=f"{noise}{complaint}\n{noise}".encode())
    assert (result.code, complaint in result.out) == (3, True)


INIT = "kernel: NVRM: GPU 0000:3b:00.0: RmInitAdapter failed! (0x23:0xffff:1195)"
AER = "[ 1.1] pcieport 0000:00:03.0: PCIe Bus Error: severity=Uncorrected"
AT = "May 27 16:50:10 a"


@pytest.mark.parametrize(
    ("log", "fatal"),
    [
        (f"{AT} {INIT}\n{AT} last message repeated 9 times", ["0000:3b:00"]),
        (f"kern.log.1:{AT} {INIT}\nkern.log:{AT} {INIT}", ["0000:3b:00"]),
        (f'{{instance="a"}} {INIT}\n{{instance="b"}} {INIT}', []),
        (
            f"{AER} (Fatal)\n[ 1.2] nvidia 0000:03:00.0: device has no AER-aware driver",
            ["0000:03:00"],
        ),
        (f"{AER} (Non-Fatal)\n[ 1.2] nvidia 0000:03:00.0: device has no AER-aware driver", []),
        (
            f"a: {AER} (Fatal)\nb: {AER} (Non-Fatal)\n"
            "a: [ 1.2] nvidia 0000:03:00.0: AER: can't recover (no error_detected callback)",
            ["0000:03:00"],
        ),
        (f"{XID}\n" + "NVRM: GPU 0000:86:00.0: GPU is lost\n" * 3, ["0000:3b:00", "0000:86:00"]),
    ],
)
def test_failures_that_depend_on_other_lines(log, fatal):
    assert [pci for _, pci, is_fatal in events("-", stdin=log.encode()) if is_fatal] == fatal


def test_what_cannot_be_read():
    no_entries = (b'{\n "dmesg": [\n ]\n}\n', b"[]", b'{"data": {"result": [], "stats": {}}}')
    for nothing in (b"", b"\r\n", b"-- No entries --\n", b"a: -- No entries --", *no_entries):
        result = gpuvigil("xid", "-", stdin=nothing)
        assert (result.code, "is empty" in result.out, "No XID" in result.out) == (3, True, False)
    result = gpuvigil("xid", "-", "--format=json", stdin=f"somebody saw {XID}".encode())
    assert (result.code, "that the kernel wrote it" in json.loads(result.out)["unknown"]) == (
        3,
        True,
    )
    assert gpuvigil("xid", "-", stdin=f"somebody saw {XID}\n{XID}".encode()).code == 1
    Path("noise").write_bytes(bytes(range(128, 256)) * 9)
    Path("cut.gz").write_bytes(gzip.compress(XID.encode())[:-9])
    for name, cause in (
        ("noise", "binary"),
        ("cut.gz", "gzip"),
        ("none", "No such"),
        (".", "directory"),
    ):
        result = gpuvigil("xid", name)
        assert (result.code, cause in result.err, result.out) == (2, True, "")


def test_the_real_logs(samples):
    found = {log.name: events(log) for log in samples.glob("kernel-log/*")}
    fell = [(79, "0000:b3:00", True)]
    assert found.pop("dmesg-T-xid119-gsp.log") == [(119, "0000:9b:00", True)] * 5
    assert found.pop("dmesg-decode-iso-xid13-43.log") == [
        (it, "0000:38:00", False) for it in (13, 13, 13, 43)
    ]
    assert found.pop("dmesg-fallen-off-bus-multiline.log") == fell
    assert found.pop("kmsg-fallen-off-bus-escaped.log") == fell
    first, *switches = found.pop("dmesg-xid79-then-sxid.log")
    assert first == (79, "0000:91:00", True)
    assert set(switches) == {("sxid:20034", f"0000:0{bus}:00", True) for bus in (5, 6, 7)}
    domains = found.pop("dmesg-xid149-154-multi-domain.log")
    assert {(pci[:4], fatal) for _, pci, fatal in domains} == {
        (it, True) for it in ("0008", "0009", "0018", "0019")
    }
    assert {name: [code for code, _, _ in it] for name, it in found.items()} == {
        "dmesg-T-xid120-119-after-sigkill.log": [120, 119],
        "journal-xid45-caused-by-previous.log": [45, 45],
        "journalctl-rminit-failed.log": ["init-failed"],
        "kmsg-no-xid.log": [],
    }


def test_the_real_lines_and_nvidias_strict_list(samples):
    for line, code, pci, _ in (
        row.split("\t") for row in (samples / "xid-lines.tsv").read_text().splitlines()[1:]
    ):
        expected = [] if code == "none" else [(int(code.removeprefix("sxid:")), pci)]
        assert [(it.code or 79, it.pci) for it in records(line)] == expected, line
    strict = XidPolicy(catalogue(), strict=True)
    with (samples.parent / "reference/xids.csv").open() as table:
        for row in csv.DictReader(table):
            is_fatal = strict.judge(int(row["code"])) in (Severity.FATAL, Severity.UNSURE)
            assert is_fatal == (row["dra_driver_fatal"] == "yes")
