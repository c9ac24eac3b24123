"""Writes our marks again where the scheduler has overwritten them, so that we can remove them
later.
"""

from gpuvigil.core.interfaces import Isolator
from gpuvigil.core.remediation.quarantine import IsolationState, to_restore
from gpuvigil.storage.ledger_client import LedgerClient


async def restored_isolation(
    isolator: Isolator, ledger_client: LedgerClient, by_person: bool = False
) -> IsolationState:
    """Restore overwritten marks, and return the state after that. Raises PlatformError."""
    isolation = await isolator.isolation_state()
    if not to_restore(ledger_client.ledger, isolation):
        return isolation
    ledger = await ledger_client.read()
    names = to_restore(ledger, isolation) if by_person or not ledger_client.switched_off else []
    restored = [await isolator.restore(name, ledger.held(name)) for name in names]
    return await isolator.isolation_state() if any(restored) else isolation
