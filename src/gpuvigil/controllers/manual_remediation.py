"""Carries out `gpuvigil remediate`: one node, now, with no budget and no time window."""

import asyncio
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from gpuvigil.controllers.remediation_runner import RemediationLedger, RemediationRunner
from gpuvigil.core.errors import InputError, PlatformError
from gpuvigil.core.interfaces import Isolator, Remediator
from gpuvigil.core.model.ledger import Ledger
from gpuvigil.core.model.remediation import Remediation, Step
from gpuvigil.core.remediation.admission import new_remediation
from gpuvigil.core.remediation.machine import Machine, with_step
from gpuvigil.core.remediation.observation import NodeObservation


async def remediate_now(
    ledger: RemediationLedger, remediator: Remediator, isolator: Isolator | None, node: str
) -> Remediation:
    """Return it as it has ended. If it is interrupted, a watch that had it goes on.

    Raises InputError if it may not begin, and PlatformError.
    """
    client, seen = ledger.client, await _checked(ledger, remediator, node)

    before = client.ledger.current_remediations().get(node)
    was_the_watchs = bool(before and before.is_running and not before.by_person)

    def begin(stored: Ledger) -> Ledger | None:
        machine, last = ledger.machine(), stored.current_remediations().get(node)
        if last and last.is_running:
            return with_step(stored, last, replace(last, by_person=True))
        if node not in stored.quarantines:
            return None
        it = machine.begin(new_remediation(node, seen, stored, machine.now), seen)
        it = replace(it, by_person=True, is_untested=bool(last and last.is_untested))
        others = (each for each in stored.remediations if each is not last or each.began)
        return replace(stored, remediations=(*others, it))

    await ledger.change(begin)
    own = client.ledger.current_remediations().get(node)
    if not (own and own.by_person and own.is_running):
        raise InputError(f"{node} has left its quarantine, or all actions were switched off")
    if isolator and own.step is Step.DRAINING:
        # A watch does this too, if one runs.
        await isolator.isolation_state()
        with suppress(PlatformError):
            async for _ in isolator.reconcile(node, client.ledger.held(node), whole=True):
                pass
    try:
        await RemediationRunner(ledger, remediator, lambda: True).run(own)
    except asyncio.CancelledError:
        with suppress(PlatformError):
            await ledger.change(partial(_given_up, node, was_the_watchs, ledger.machine()))
        raise
    return next((it for it in client.ledger.remediations if it.id == own.id), own)


def _given_up(node: str, was_the_watchs: bool, machine: Machine, stored: Ledger) -> Ledger | None:
    it = stored.current_remediations().get(node)
    if it and it.is_running and was_the_watchs:
        return with_step(stored, it, replace(it, by_person=False))
    if it and it.step is Step.DRAINING:
        # It must not keep its place in the budget for a day. The later steps end sooner.
        why = "`gpuvigil remediate` was stopped while draining"
        return with_step(stored, it, machine.enter(it, Step.NEEDS_PERSON, "off", why))
    return None


async def _checked(ledger: RemediationLedger, remediator: Remediator, node: str) -> NodeObservation:
    """Raises InputError if the node must not be remediated."""
    client = ledger.client
    if client.switched_off:
        raise InputError(f"all actions are off: {client.switched_off}")
    if node not in client.ledger.quarantines:
        raise InputError(f"{node} is not in quarantine, and only such a node is remediated")
    await ledger.watch.collector.check_now(node)
    seen, last = ledger.observe(node), client.ledger.current_remediations().get(node)
    if last and (lacking := [it for it in last.commands if it not in ledger.config.commands]):
        raise InputError(f"the last remediation of {node} had {lacking[0]}: give that here too")
    if not (last and last.is_running):
        blocker = await remediator.obstacle(node) or seen.blocker
        if why := seen.forbidden or (blocker and blocker.detail):
            raise InputError(f"{node} cannot be remediated now: {why}")
    return seen
