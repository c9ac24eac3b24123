"""Takes the steps of a remediation with the site's commands, where it has given them."""

import asyncio
from collections.abc import Sequence

from gpuvigil.clients.user_command import UserCommand
from gpuvigil.core.errors import PlatformError
from gpuvigil.core.interfaces import Remediator
from gpuvigil.core.model.remediation import Remediation, Step, Wait
from gpuvigil.core.remediation.machine import (
    SUCCEEDED,
    Progress,
    RemediationConfig,
    State,
    failed,
    running,
)

# A slower command goes on in the background.
_WAIT = 1.0
_OPTIONS = {
    Step.DRAINING: "--drain-command",
    Step.RESETTING: "--reset-command",
    Step.REBOOTING: "--reboot-command",
    Step.TESTING: "--test-command",
}


class CommandRemediator(Remediator):
    """`platform` takes the steps that have no command. Raises InputError for a bad command."""

    def __init__(self, platform: Remediator, config: RemediationConfig) -> None:
        texts = (
            config.drain_command,
            config.reset_command,
            config.reboot_command,
            config.test_command,
        )
        self._commands = {
            step: UserCommand.parse(option, text, config.timeout_of(step))
            for (step, option), text in zip(_OPTIONS.items(), texts, strict=True)
            if text
        }
        self._platform = platform
        self._tasks: dict[str, tuple[object, asyncio.Task[Progress]]] = {}
        """The last command of each node, and the step that it belongs to."""

    async def obstacle(self, node: str) -> Wait | None:
        return await self._platform.obstacle(node)

    async def drain(self, it: Remediation, evicts_jobs: bool) -> Progress:
        progress = await self._platform.drain(it, evicts_jobs)
        if Step.DRAINING not in self._commands or progress.state is not State.SUCCEEDED:
            return progress
        if (progress := await self._poll(it, Step.DRAINING, True)).state is State.RUNNING:
            return progress
        del self._tasks[it.node]
        return (
            SUCCEEDED
            if progress.state is State.SUCCEEDED
            else running("jobs", progress.wait.detail)
        )

    async def reset(self, it: Remediation, is_first: bool) -> Progress:
        if Step.RESETTING not in self._commands:
            return await self._platform.reset(it, is_first)
        return await self._poll(it, Step.RESETTING, is_first)

    async def reboot(self, it: Remediation, is_first: bool) -> Progress:
        if Step.REBOOTING not in self._commands:
            return await self._platform.reboot(it, is_first)
        # ssh fails when the reboot ends its connection, so a failure proves nothing.
        said = (await self._poll(it, Step.REBOOTING, is_first)).wait.detail
        return running("boot", f"the boot ID has not changed yet; {said}".removesuffix("; "))

    async def test(self, it: Remediation) -> Progress:
        if Step.TESTING not in self._commands:
            return await self._platform.test(it)
        return await self._poll(it, Step.TESTING, True)

    async def cancel(self, it: Remediation) -> None:
        if it.step not in self._commands:
            await self._platform.cancel(it)

    async def _poll(self, it: Remediation, step: Step, may_start: bool) -> Progress:
        key, option = (it.id, it.since, step), _OPTIONS[step]
        if it.node not in self._tasks or self._tasks[it.node][0] != key:
            if not may_start:
                return running("command", f"an earlier process may have run {option}")
            gpus = it.to_reset if step is Step.RESETTING else (it.gpu,)
            self._tasks[it.node] = key, asyncio.create_task(self._run(step, it.node, gpus))
        task = self._tasks[it.node][1]
        await asyncio.wait([task], timeout=_WAIT)
        return task.result() if task.done() else running("command", f"{option} is running")

    async def _run(self, step: Step, node: str, gpus: Sequence[str]) -> Progress:
        try:
            for gpu in gpus:
                values = {"node": node, "host": await self._platform.host_of(node)}
                await self._commands[step].run(
                    values | ({"gpu": gpu} if step is Step.RESETTING else {})
                )
        except PlatformError as error:
            return failed(f"{_OPTIONS[step]} failed: {error}")
        return SUCCEEDED
