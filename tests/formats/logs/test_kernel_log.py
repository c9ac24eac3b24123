"""Kernel logs in the forms in which people keep them, and who wrote each line."""

import json
import os
import shutil
import subprocess
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuvigil.core.model.log_record import Topic
from gpuvigil.formats.logs.kernel_log import LogReader

XID = "NVRM: Xid (PCI:0000:3b:00): 79, pid=7, name=a, GPU has fallen off the bus."
FALLEN = (
    "NVRM: The NVIDIA GPU 0000:b3:00.0\n"
    "NVRM: (PCI ID: 10de:26b5) installed in this system has\n"
    "NVRM: fallen off the bus and is not responding to commands."
)
FOUND, QUOTED, UNKNOWN = ([(79, "0000:3b:00")], 0, 0), ([], 1, 0), ([], 0, 1)
TIME = "2026-05-27T16:50:10.25Z"
SYSLOG = "May 27 16:50:10 gpu-1"


def read(log, pasted=True):
    reader = LogReader(pasted)
    records = [*reader.feed(log.encode() if isinstance(log, str) else log), *reader.finish()]
    known = [(it.code, it.pci) for it in records if it.topic is not Topic.UNKNOWN]
    return known, reader.quoted, len(records) - len(known)


@pytest.mark.parametrize(
    "prefix",
    [
        "",
        "4,1227,437812449932,-,caller=T1;",
        "<4>[  12.345678] [ T123] ",
        "[  12.345678 <    0.000100>][    C3] ",
        "[Sun Feb 23 16:24:18 2025] ",
        "[मंगल फ़र॰ 23 16:24:18 2025] ",
        "[Feb23 16:24] ",
        "\x1b[32m[  +0.000012] \x1b[0m\x1b[33m",
        "kern  :warn  : 2025-01-21T04:41:44,283302+00:00 ",
        "May  7 16:50:10 gpu-1 kernel: [16450076.435595] ",
        " 5月 27 16:50:10 gpu-1 kernel: ",
        "thg 5 27 16:50:10 gpu-1 kernel: ",
        "2025-05-27T16:50:10.1+02:00 gpu-1.example kernel: ",
        "Tue 2025-05-27 16:50:10 CEST gpu-1 kernel: ",
        "Tue 2025-05-27 16:50:10 +03 gpu-1 kernel: ",
        "[ 1843.308145] gpu-1 kernel: ",
        "kernel: ",
        "<4>1 2025-05-27T16:50:10Z gpu-1 kernel - - - ",
        '187 <3>1 2025-05-27T16:50:10Z gpu-1 kernel - - [meta n="1\\]"][a b="c"] \ufeff[ 1.5] ',
        f"{SYSLOG} kern.warn kernel: ",
        f"2001:db8::7: kern:     err: [{TIME}]: ",
        f'{TIME} {{job="kmsg", node="a"}}  ',
        f'{TIME} {{filename="/var/log/syslog"}} {SYSLOG} kernel: ',
        f"{TIME} {{}} [ 1.5] ",
        f"{TIME} ip-192-0-2-7/messages {SYSLOG} kernel: ",
        f"{TIME} i-0abc [ 1843.308145] ",
        f"{TIME} i-0abc/dmesg ",
        f"{TIME} i-0abc <4>1 {TIME} gpu-1 kernel - - - ",
        f"EVENTS\t1779900610250\t{SYSLOG} kernel: ",
        '1779900610250,"[ 1.5] ',
        f"{SYSLOG} kernel: message repeated 3 times: [ ",
    ],
)
def test_the_kernels_own_lines(prefix):
    assert read(prefix + XID) == read(prefix + XID, pasted=False) == FOUND


@pytest.mark.parametrize("source", ["gpu-1: ", "a/kern.log:12:", "7:", "    12\t", "> ", "k.log-"])
@pytest.mark.parametrize(
    ("prefix", "answer"),
    [
        ("[ 1.2] ", FOUND),
        (f"{SYSLOG} kernel: ", FOUND),
        (f"{TIME} gpu-1 kernel: ", FOUND),
        ("12月 28 23:00:00 gpu-1 kernel: ", FOUND),
        (f"<4>1 {TIME} gpu-1 kernel - - - ", FOUND),
        (f"{SYSLOG} selftest[12]: ", QUOTED),
        (f"{SYSLOG} bob: kernel: ", QUOTED),
    ],
)
def test_what_tools_put_before_a_line(source, prefix, answer):
    assert read(source + prefix + XID) == answer


@pytest.mark.parametrize(
    "prefix",
    [
        "12,1228,437812449932,-;",
        "4,1228,437812449932,-;audit: exe=",
        "4,1228,437812449932,-;a\\x0a",
        "user  :warn  : [ 12.3] ",
        "<30>[ 12.3] ",
        "[ 12.3] overlayfs: cannot look up ",
        f"{SYSLOG} bob: ",
        f"{SYSLOG} kernel[4242]: ",
        f"{SYSLOG} user.warn kernel: ",
        f"{SYSLOG} kernel: audit: exe=",
        f"{SYSLOG} sshd[9]: Invalid user kernel: ",
        f"{SYSLOG} bob[9]: 4,1,1,-;",
        f"{SYSLOG} monitor[9]: {SYSLOG} kernel: ",
        f"<13>1 {TIME} gpu-1 kernel - - - ",
        f"<30>1 {TIME} gpu-1 monitor 12 - - ",
        f"192.0.2.1: daemon: warning: [{TIME}]: ",
        f'{TIME} {{transport="stdout", unit="a.service"}} [ 1.5] ',
        f'{TIME} {{pod="trainer-0"}} ',
        f"{TIME} i-0abc {SYSLOG} monitor[9]: ",
    ],
)
def test_text_that_a_user_got_into_the_log(prefix):
    assert read(prefix + XID) == read(prefix + XID, pasted=False) == QUOTED


@pytest.mark.parametrize(
    "line",
    [
        f"gpu-1: {XID}",
        f"the log had {XID}",
        f"{SYSLOG} {XID}",
        f'{TIME} {{node="a"}} {XID}',
        f'{TIME} {{job="journal", unit=""}} {XID}',
        f'{TIME} {{pod="kmsg-reader-7"}} {XID}',
        "[ 1.5] NVRM: Xid (PCI:0000:3b:00): 94, pid=7, name=a, Contained: SM (0x1). RST: No, D->",
        "[ 1.5] nvidia-nvswitch1: SXid (PCI:0000:c1:00.0): 24007, Fa>",
        f"{TIME} i-0abc {XID}",
        f"{TIME} ERROR we saw kernel: {XID}",
        f"    MESSAGE={XID}",
        f'\t"MESSAGE" : "{XID}",',
        json.dumps({"msg": XID}),
        json.dumps({"unusual": XID}),
        "[ 1.5] NVRM: Xid (PCI:0000:3b",
        f"{'x' * 50_000} {XID}",
    ],
    ids=lambda line: line[:40],
)
def test_a_line_that_cannot_be_judged_is_counted(line):
    assert read(line) == read(line, pasted=False) == UNKNOWN


def test_an_agent_takes_no_line_that_a_user_can_add_to_a_message():
    for later_line in (XID, f"{SYSLOG} kernel: {XID}"):
        assert read(f"{SYSLOG} bob: hello\n    {later_line}", pasted=False) == QUOTED
    assert read(f"    {XID}") == FOUND


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    ("entry", "answer"),
    [
        ({"pri": 4, "msg": XID}, FOUND),
        ({"pri": 12, "msg": XID}, QUOTED),
        ({"fac": "kern", "pri": "warn", "msg": XID}, FOUND),
        ({"ident": "kernel", "message": XID}, FOUND),
        ({"labels": {"transport": "kernel"}, "line": XID}, FOUND),
        ({"stream": {"job": "dmesg"}, "values": [["1", "noise {"], ["2", XID]]}, FOUND),
        ({"timestamp": 1, "message": f"{SYSLOG} kernel: {XID}"}, FOUND),
        ({"timestamp": 1, "message": f"{SYSLOG} bob: {XID}"}, QUOTED),
        ({"message": json.dumps({"ident": "kernel", "message": XID})}, FOUND),
        ({"message": json.dumps({"ident": "bob", "message": XID})}, QUOTED),
        ({"field": "@message", "value": f"{SYSLOG} kernel: {XID}"}, FOUND),
        ({"log": XID, "kubernetes": {"pod_name": "monitor"}}, QUOTED),
        ({"_TRANSPORT": "stdout", "MESSAGE": json.dumps({"pri": 4, "msg": XID})}, QUOTED),
    ],
)
def test_entries_among_many_in_a_json_document(entry, answer, indent):
    others = [{"pri": 6, "msg": "eth0: link up {"}] * 2000
    assert read(json.dumps({"entries": [*others, entry, *others]}, indent=indent)) == answer


@pytest.mark.parametrize("size", [1000, 100_000])
def test_long_streams_of_loki_keep_their_labels(size):
    values = [["1779900610250000000", it] for it in [*["eth0: up"] * 2000, XID] * 2]
    streams = [{"stream": {"transport": it}, "values": values} for it in ("stdout", "kernel")]
    data = json.dumps({"data": {"resultType": "streams", "result": streams}}).encode()
    reader = LogReader(pasted=True)
    found = [it for at in range(0, len(data), size) for it in reader.feed(data[at : at + size])]
    assert ([it.code for it in (*found, *reader.finish())], reader.quoted) == ([79, 79], 2)


@pytest.mark.parametrize("source", ["     {}\t", "gpu-1: ", "syslog:", "syslog:{}:"])
def test_the_later_lines_of_a_services_message_behind_a_tools_prefix(source):
    first, later = f"{SYSLOG} check[1]: found:", f"{'':32}[ 12.3] {XID}"
    assert read(f"{source.format(1)}{first}\n{source.format(2)}{later}") == QUOTED
    assert read(source.format(2) + later) == UNKNOWN


def test_messages_of_several_lines_from_two_hosts():
    first, *later = FALLEN.split("\n")
    log = [f"a: [ 1.1] {first}", f"b: [ 1.1] {first.replace('b3', '18')}"]
    log += [f"{host}: {'':16}{line}" for host in "ab" for line in later]
    assert read("\n".join(log)) == ([(0, "0000:b3:00"), (0, "0000:18:00")], 0, 0)


@given(st.lists(st.integers(0, 60_000), max_size=6), st.booleans())
def test_where_a_stream_is_cut_does_not_matter(cuts, pasted):
    repeated = f"{XID}\nNVRM: GPU 0000:3b:00.0: GPU has fallen off the bus.\n{FALLEN}\n"
    data = ((repeated + "noise\n" * 20) * 200).encode()
    reader, ends = LogReader(pasted), [0, *sorted(cuts), len(data)]
    found = [it for start, end in pairwise(ends) for it in reader.feed(data[start:end])]
    assert [it.pci for it in (*found, *reader.finish())] == ["0000:3b:00", "0000:b3:00"] * 200


@pytest.fixture(scope="module")
def journal(tmp_path_factory):
    """A real journal, in which a service quotes XIDs between two failures that the kernel logs."""
    kernel = {"_TRANSPORT": "kernel", "SYSLOG_FACILITY": "0", "SYSLOG_IDENTIFIER": "kernel"}
    service = {"_TRANSPORT": "stdout", "SYSLOG_IDENTIFIER": "monitor", "_PID": "77"}
    quote = XID.replace("3b", "aa")
    entries = [
        {"MESSAGE": XID, **kernel},
        {"MESSAGE": quote, **service},
        {**service, "MESSAGE": f"it said\n{quote}"},
        {**kernel, "MESSAGE": FALLEN},
    ]
    export = b""
    for number, entry in enumerate(entries, 1):
        export += f"__REALTIME_TIMESTAMP={1779900610_000000 + number}\n".encode()
        export += f"__MONOTONIC_TIMESTAMP={number}\n_BOOT_ID={'1' * 32}\n_HOSTNAME=a\n".encode()
        for name, text in entry.items():
            export += f"{name}\n".encode() + len(text).to_bytes(8, "little") + f"{text}\n".encode()
        export += b"\n"
    file = tmp_path_factory.mktemp("journal") / "test.journal"
    writer = shutil.which("systemd-journal-remote", path="/usr/lib/systemd:/lib/systemd")
    subprocess.run([writer, f"--output={file}", "-"], input=export, check=True, capture_output=True)
    return file


@pytest.mark.parametrize(
    "form",
    [
        *(f"short{it}" for it in ("", "-full", "-iso", "-iso-precise", "-precise", "-unix")),
        *("short-monotonic", "short-delta", "with-unit", "verbose", "export"),
        *(f"json{it}" for it in ("", "-pretty", "-sse", "-seq")),
    ],
)
def test_each_output_of_the_real_journalctl(journal, form):
    for options, colours in (([], "0"), (["--no-hostname", "--utc"], "1")):
        command = ["journalctl", f"--file={journal}", f"--output={form}", *options]
        log = subprocess.check_output(command, env=os.environ | {"SYSTEMD_COLORS": colours})
        assert read(log) == ([(79, "0000:3b:00"), (0, "0000:b3:00")], 2, 0), log


@pytest.mark.parametrize("locale", ["ko_KR.EUC-KR", "vi_VN.UTF-8", "th_TH.TIS-620"])
def test_the_real_journalctl_in_another_locale(journal, locale):
    language, encoding = locale.split(".")
    subprocess.run(["localedef", "-i", language, "-f", encoding, f"./{locale}"], check=True)
    settings = {"LOCPATH": ".", "LC_ALL": locale}
    log = subprocess.check_output(["journalctl", f"--file={journal}"], env=os.environ | settings)
    assert b"May" not in log
    assert read(log) == ([(79, "0000:3b:00"), (0, "0000:b3:00")], 2, 0)


def test_a_journal_message_that_is_not_utf8():
    cut_name = XID.encode().replace(b"name=a", b"name=\xe8\xae")
    entry = {"MESSAGE": list(cut_name), "_TRANSPORT": "kernel"}
    assert read(json.dumps(entry)) == read(json.dumps(entry, indent=1)) == FOUND


@pytest.mark.parametrize("options", ["--json", "--json -x", "-r", "-x", "-xT", "-xe", "-xd", "-xt"])
def test_the_real_dmesg(options):
    for priority, answer in ((4, FOUND), (12, QUOTED)):
        if options == "--json" and answer is QUOTED:
            continue  # It leaves the facility out.
        Path("ring").write_text(f"<{priority}>[   12.345678] {XID}\n")
        assert read(subprocess.check_output(["dmesg", "--file=ring", *options.split()])) == answer
