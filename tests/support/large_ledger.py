"""The ledger of the largest fleet, with long names and a full quarantine budget."""

import random
import uuid

from gpuvigil.core.model.agent_report import Fault
from gpuvigil.core.model.findings import Code
from gpuvigil.core.model.ledger import MOST_NODES, Count, Ledger, Quarantine
from gpuvigil.core.model.remediation import Remediation, Step, Wait


def large_ledger(now):
    dice = random.Random(1)

    def an_id():
        return str(uuid.UUID(int=dice.getrandbits(128)))

    def a_name():
        return f"gke-training-cluster-europe-west4-h100-large-pool-{dice.getrandbits(52):013x}"

    counts = {a_name(): Count(an_id(), 8) for _ in range(MOST_NODES)}
    quarantines, times, remediations = {}, {}, []
    for name in dice.sample([*counts], MOST_NODES // 10):
        gpu, at = f"GPU-{an_id()}", now - 999 * dice.random()
        text = f"XID 79 (GPU dropped off PCIe): pid={dice.randrange(99999)}, fallen off the bus"
        fault = Fault(an_id()[:20], Code.XID, text, at, gpu, pci="0000:18:00", xid=79, boot=an_id())
        quarantines[name], times[gpu] = Quarantine(counts[name].machine, at, (fault,)), (at,)
        wait = Wait("budget", "only 1 node may be remediated at a time")
        remediations.append(
            Remediation(
                an_id()[:19], name, "xid", gpu, (fault.id,), at, at, Step.WAITING, at, at + 9, wait
            )
        )
    return Ledger(
        counts=counts,
        intervals=dict.fromkeys(counts, 120),
        quarantines=quarantines,
        quarantine_times=times,
        closed={name: (an_id()[:20],) for name in [*counts][:2000]},
        remediations=tuple(remediations),
    )
