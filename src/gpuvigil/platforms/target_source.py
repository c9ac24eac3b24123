"""Reads the user's targets from files, URLs and Ansible, and again when they change."""

import asyncio
import glob
import io
import logging
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress

from msgspec.structs import replace

from gpuvigil.clients.command import run_program
from gpuvigil.clients.files import read_file
from gpuvigil.clients.http import RequestError
from gpuvigil.clients.reloading_file import file_stamp
from gpuvigil.config.access import read_access
from gpuvigil.config.fleet import Config
from gpuvigil.core.errors import InputError, PlatformError, TemporaryError
from gpuvigil.core.model.findings import Code, Finding
from gpuvigil.core.model.inventory import Inventory, SavedPage
from gpuvigil.core.text import counted
from gpuvigil.formats.address import exporter_url
from gpuvigil.formats.text import MAX_BYTES, printable
from gpuvigil.platforms.backend import Clients
from gpuvigil.platforms.direct import TargetDefaults
from gpuvigil.platforms.targets import STANDARD_INPUT, TargetList, target_inventory, user_path

log = logging.getLogger(__name__)

_ANSIBLE, _URL = "ansible:", ("http://", "https://")
_POLL, _REFRESH, _ANSIBLE_TIMEOUT = 0.5, 60.0, 120.0
_REMEDY = (
    "Correct the list of targets that this finding names. A watch reads it again when it changes, "
    "and on SIGHUP. If the list is no longer needed, remove it from the command, or delete the "
    "file that matches your pattern, and restart the watch."
)


class TargetSource:
    def __init__(self, arguments: Sequence[str], config: Config, clients: Clients) -> None:
        if STANDARD_INPUT in arguments and f"@{STANDARD_INPUT}" in arguments:
            raise InputError("standard input cannot be both a page and a list of targets")
        if "@" in arguments:
            raise InputError("@ needs the name of a file right after it")
        scrape = config.scrape
        self._targets = [it for it in arguments if not it.startswith("@")]
        self._lists = [it[1:] for it in dict.fromkeys(arguments) if it.startswith("@")]
        self._defaults = TargetDefaults(
            clients.access.scheme,
            scrape.exporter_port,
            config.platform.expect_gpus,
            scrape.agent_port,
        )
        self._takes_pages = config.command == "audit"
        self._http = clients.http
        self._access = read_access(config.lists, config.command, scrape.use_proxy)
        self._stdin = sys.stdin.buffer if sys.stdin else io.BytesIO()
        self._pipes: dict[str, bytes] = {}
        self._had_targets: set[str] = set()
        self._stamps: object = None
        self._inventory = Inventory("targets", "", ())
        self._asked = asyncio.Event()

    async def read(self) -> Inventory:
        """Read every list. Raises InputError, also if one has lost all of its targets."""
        self._stamps = self._stamps_now()
        named = [(it, name) for it in self._lists for name in _expanded(it)]
        lists = [await self._read_list(name) for _, name in named]
        inventory, filled = await asyncio.to_thread(
            target_inventory, self._targets, lists, self._defaults, self._stdin
        )
        if lost := sorted(self._had_targets - filled):
            is_there = any(it.title == lost[0] for it in lists)
            raise InputError(f"{lost[0]} {'has become empty' if is_there else 'is gone'}")
        # A file that only matches a pattern may be empty, as it may for Prometheus.
        by_pattern = {name for given, name in named if name != given}
        empty = (it.title for it in lists if it.title not in filled | by_pattern)
        findings = (Finding(Code.LIST_UNUSABLE, f"{it} has no target", _REMEDY) for it in empty)
        if inventory.nodes:
            inventory = replace(inventory, findings=tuple(findings))
        saved = [node.name for node in inventory.nodes if isinstance(node.source, SavedPage)]
        if saved and not self._takes_pages:
            raise InputError(f"{saved[0]} is a saved page, which only `gpuvigil audit` can read")
        self._inventory, self._had_targets = inventory, filled
        return inventory

    def reload(self) -> None:
        self._asked.set()

    async def follow(self, update: Callable[[Inventory], None]) -> None:
        """Pass on each new inventory. If a list is broken, the last one stays, with a finding."""
        trouble = ""
        while self._lists:
            await self._wait_for_a_change()
            before = self._inventory
            try:
                update(inventory := await self.read())
            except InputError as error:
                kept = f"the last {counted(len(before.nodes), 'target')} are still checked"
                finding = Finding(Code.LIST_UNUSABLE, f"{error}; {kept}", _REMEDY)
                update(replace(before, findings=(finding,)))
                if finding.evidence != trouble:
                    log.warning("%s", printable(trouble := finding.evidence))
            else:
                if trouble or inventory != before:
                    log.info("the list was read again: %s", inventory.detected_by)
                trouble = ""

    async def _wait_for_a_change(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_REFRESH):
                # A file must stay the same for one poll, so that it is not read half written.
                before = self._stamps
                while not self._asked.is_set():
                    await asyncio.sleep(_POLL)
                    if (now := self._stamps_now()) == before != self._stamps:
                        break
                    before = now
        self._asked.clear()

    def _stamps_now(self) -> object:
        files = (name.removeprefix(_ANSIBLE) for it in self._lists for name in _expanded(it))
        return [(it, file_stamp(user_path(it))) for it in files if it not in self._pipes]

    async def _read_list(self, name: str) -> TargetList:
        if name.startswith(_URL):
            return await self._fetch(name)
        if name.startswith(_ANSIBLE):
            return TargetList(name, await _ask_ansible(name.removeprefix(_ANSIBLE)), is_remote=True)
        if name in self._pipes:
            return TargetList(name, self._pipes[name])
        is_stdin = name == STANDARD_INPUT
        data = self._stdin.read(MAX_BYTES + 1) if is_stdin else read_file(user_path(name))
        if is_stdin or not user_path(name).is_file():
            self._pipes[name] = data
        return TargetList(name, data)

    async def _fetch(self, url: str) -> TargetList:
        # The query can have a token, so messages leave it out.
        title = url.partition("?")[0]
        exporter_url(title, "http", 80)
        try:
            reply = await self._http.request(url, self._access)
        except RequestError as error:
            raise TemporaryError(f"cannot read {title}: {error}") from None
        if reply.status != 200:
            raise TemporaryError(f"cannot read {title}: HTTP {reply.status}")
        return TargetList(title, reply.body, is_remote=True)


async def _ask_ansible(source: str) -> bytes:
    # Without this, Ansible leaves out a source that it cannot parse, and exits 0.
    variables = {"ANSIBLE_INVENTORY_ANY_UNPARSED_IS_FAILED": "1"}
    # The systemd unit makes the home folder read-only.
    variables["ANSIBLE_LOCAL_TEMP"] = tempfile.gettempdir()
    words = [
        "ansible-inventory",
        "--list",
        *([f"--inventory={user_path(source)}"] if source else []),
    ]
    try:
        return (await run_program(words, _ANSIBLE_TIMEOUT, variables, only_stdout=True)).encode()
    except PlatformError as error:
        raise TemporaryError(str(error)) from None


def _expanded(name: str) -> list[str]:
    """Return the files that match a pattern such as `targets/*.json`, or else the name itself."""
    is_pattern = "*" in name and not name.startswith((_ANSIBLE, *_URL))
    return (sorted(glob.glob(os.fspath(user_path(name)))) if is_pattern else []) or [name]  # noqa: PTH207
