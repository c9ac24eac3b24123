"""What a remediation can do on a plain host without the site's commands."""

from gpuvigil.core.interfaces import Remediator, Store
from gpuvigil.core.model.remediation import Remediation, Wait
from gpuvigil.core.remediation.machine import SUCCEEDED, Progress, failed
from gpuvigil.platforms.command_isolator import RecordedMarks


class PlainRemediator(Remediator):
    def __init__(self, store: Store) -> None:
        self._marks = RecordedMarks(store)

    async def obstacle(self, node: str) -> Wait | None:
        if await self._marks.is_quarantined(node):
            return None
        return Wait("mark", "--quarantine-command has not succeeded yet")

    async def host_of(self, node: str) -> str:
        """The list may have given the name to another host since."""
        return await self._marks.marked_host(node)

    async def drain(self, it: Remediation, evicts_jobs: bool) -> Progress:
        """Only the site's commands know of a plain host's work."""
        return SUCCEEDED

    async def reboot(self, it: Remediation, is_first: bool) -> Progress:
        return failed("it needs a reboot, and there is no --reboot-command")
