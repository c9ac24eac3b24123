import random

import pytest

from gpuvigil.core.controls import Role, Unit
from gpuvigil.core.ledger import DAY, Actor, Attempt, Count, Ledger, Outcome
from gpuvigil.formats.ledger import (
    MAX_BYTES,
    pack_evidence,
    read_ledger,
    unpack_evidence,
    write_ledger,
)
from gpuvigil.formats.text import UnreadableError

# Users have this stored. It must open whole in every later release.
VERSION_1 = (
    '{"version":1,"counts":{"gpu-a":["uid-a",8]},"scars":{"gpu-a":{"machine":"uid-a","version":"v",'
    '"failed_memory":["GPU-1"],"lost_fields":{"GPU-2":["DCGM_FI_DEV_GPU_UTIL"]},"doubted":true}},'
    '"released":{"gpu-b":50.0},"attempts":[{'
    '"node":"gpu-a","by":"watch","code":"exporter-empty","finding":"no GPU","started":100.0,'
    '"steps":[{"role":"hostengine","name":"ns/e","identity":"1"},'
    '{"role":"exporter","name":"ns/x","identity":null}],"step_since":130.0,"step":1,"issued":true,'
    '"engine_answers":true,"in_outage":true,"outcome":"cured","result":"fresh","ended":160.0,'
    '"evidence":"eNqrVipITE9VslIqSa0oUaoFAChZBR0="}]}'
)
VERSION_2 = (
    '{"version":2,"counts":{},"scars":{},"released":{},"attempts":[],"quarantines":{"gpu-a":{'
    '"machine":"uid-a","since":90.0,"faults":[{"id":"f1","code":"xid","detail":"XID 119",'
    '"time":89.5,"gpu":"GPU-1","pci":"0000:3b:00","xid":119,"boot":"b","load":"77",'
    '"reset_asked":true,"proof":"the node has rebooted"}],"chronic":["GPU-1"]}},'
    '"closed":{"gpu-a":["f0"]},"strikes":{"GPU-1":[10.0,50.0,90.0]}}'
)
RECOVERED = (
    '{"node":"gpu-a","by":"watch","code":"exporter-empty","finding":"no GPU","started":100.0,'
    '"steps":[{"role":"exporter","name":"ns/x","identity":"1"}],"step_since":130.0,'
    '"outcome":"failed","recovered":true}'
)
WITH_OPTIONAL_FIELDS = (
    VERSION_2.replace("[],", f'[{RECOVERED[:-1]},"release":50.0}}],')[:-1]
    + ',"intervals":{"gpu-a":300}}'
)


def test_version_1_opens_whole():
    ledger = read_ledger(VERSION_1)
    migrated = VERSION_1.replace('"version":1', '"version":2')[:-1]
    assert write_ledger(ledger, 200) == migrated + ',"quarantines":{},"closed":{},"strikes":{}}'
    assert unpack_evidence(ledger.attempts[0].evidence) == {"page": "text"}


@pytest.mark.parametrize(
    "text", [VERSION_2, VERSION_2.replace("[],", f"[{RECOVERED}],"), WITH_OPTIONAL_FIELDS]
)
def test_version_2_opens_whole(text):
    assert write_ledger(read_ledger(text), 200) == text


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "damaged"),
        ("{}", "damaged"),
        (VERSION_1[:-9], "damaged"),
        (VERSION_1.replace('"step":1', '"step":2'), "damaged"),
        ('{"version":3}', "version 3, and this release reads 1 to 2"),
    ],
)
def test_what_is_no_ledger(text, cause):
    with pytest.raises(UnreadableError, match=cause):
        read_ledger(text)


def test_it_stays_bounded_and_keeps_what_budgets_need():
    noise = pack_evidence({"log": random.Random(0).randbytes(500_000).hex()})
    assert "characters left out" in unpack_evidence(noise)["log"]
    steps = (Unit(Role.EXPORTER, "ns/x", "uid"),)
    attempts = [
        Attempt(
            "n",
            Actor.WATCH,
            "c",
            "f" * 400,
            time,
            steps,
            time,
            outcome=Outcome.CURED,
            evidence=noise,
        )
        for time in range(0, int(9 * DAY), 180)
    ]
    counts = {f"gpu-node-{number:05}.example": Count("u" * 36, 8) for number in range(5000)}
    text = write_ledger(Ledger(counts=counts, attempts=tuple(attempts)), 9 * DAY)
    kept = read_ledger(text)
    assert len(text) <= MAX_BYTES
    assert len(kept.attempts_on("n", 9 * DAY)) == 479
    assert (kept.counts, kept.attempts[0].evidence, kept.attempts[-1].evidence) == (
        counts,
        b"",
        noise,
    )
