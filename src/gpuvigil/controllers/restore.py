"""Takes back our marks where the scheduler has overwritten them, so that they can be lifted."""

from gpuvigil.core.interfaces import Marker
from gpuvigil.core.remediation.quarantine import Survey, to_restore
from gpuvigil.storage.ledger_client import Keeper


async def restored_survey(marker: Marker, keeper: Keeper, by_person: bool = False) -> Survey:
    """Raises PlatformError."""
    survey = await marker.survey()
    if not to_restore(keeper.ledger, survey):
        return survey
    ledger = await keeper.read()
    names = to_restore(ledger, survey) if by_person or not keeper.switched_off else []
    restored = [await marker.restore(name, ledger.held(name)) for name in names]
    return await marker.survey() if any(restored) else survey
