import random

import pytest

from gpuvigil.core.model.ledger import DAY, Actor, Attempt, Count, Ledger, Outcome
from gpuvigil.core.model.restart_targets import Component, Role
from gpuvigil.formats.text import UnreadableError
from gpuvigil.storage.ledger_json import (
    MAX_BYTES,
    pack_evidence,
    read_ledger,
    unpack_evidence,
    write_ledger,
)
from tests.released.release import sample

VERSION_1 = sample("ledger-1.json")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "damaged"),
        ("{}", "damaged"),
        (VERSION_1[:-9], "damaged"),
        (VERSION_1.replace('"step":1', '"step":2'), "damaged"),
        ('{"version":4}', "version 4, and this release reads 1 to 3"),
    ],
)
def test_what_is_no_ledger(text, cause):
    with pytest.raises(UnreadableError, match=cause):
        read_ledger(text)


def test_it_stays_bounded_and_keeps_what_budgets_need():
    noise = pack_evidence({"log": random.Random(0).randbytes(500_000).hex()})
    assert "characters left out" in unpack_evidence(noise)["log"]
    steps = (Component(Role.EXPORTER, "ns/x", "uid"),)
    attempts = [
        Attempt(
            "n",
            Actor.WATCH,
            "c",
            "f" * 400,
            time,
            steps,
            time,
            outcome=Outcome.REPAIRED,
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
