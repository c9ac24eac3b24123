"""Collects the evidence about one node for `gpuvigil bundle`."""

import base64
import json
import os
import time
from pathlib import Path

import msgspec
from msgspec.structs import replace

from gpuvigil.app.fleet import open_fleet, scrape_access
from gpuvigil.app.history import ask_store
from gpuvigil.app.status import read_overview
from gpuvigil.config.fleet import Config
from gpuvigil.core.errors import InputError, PlatformError, no_such
from gpuvigil.core.history.node_incidents import driver_of, gpus_of, vbios_of
from gpuvigil.core.history.query import Answer, Question
from gpuvigil.core.model.agent_report import AgentUnreachable
from gpuvigil.core.model.findings import Code
from gpuvigil.core.monitoring.node_state import NodeState
from gpuvigil.fleet.watch import Watch
from gpuvigil.platforms.backend import Backend, SavedState
from gpuvigil.report.bundle import Bundle, archive
from gpuvigil.report.history.data import history_json
from gpuvigil.report.history.table import history_table
from gpuvigil.report.status import status_table
from gpuvigil.report.times import Stamps

_TARGET_HINT = "For a plain host, give the watch's TARGET after the node's name."


async def make_bundle(config: Config, name: str, since: float, path: Path) -> Bundle:
    """Raises InputError if nothing is known of the node, or the file cannot be written."""
    bundle = Bundle(name, time.time())
    async with open_fleet(config) as (backend, _):
        answer = await _add_history(bundle, backend, since)
        watch = Watch(backend.platform, config, lambda _: None, time.time)
        inventory = await watch.nodes.take_inventory()
        if state := watch.nodes.states.get(name):
            await watch.collector.check(state, thorough=True)
            _add_state(bundle, state)
            await _add_evidence(bundle, backend, state)
        elif answer and name in answer.history.nodes:
            why = inventory.findings[0].evidence if inventory.findings else "it is not in the fleet"
            bundle.missing["the node's page, its agent's report and its logs"] = why
        elif inventory.findings:
            raise InputError(inventory.findings[0].evidence)
        else:
            raise no_such("node", name, watch.nodes.states, _TARGET_HINT)
        await _add_status(bundle, backend, config)
    _add_from_incidents(bundle, answer)
    _write(path, archive(bundle, _secrets(config)))
    return bundle


async def _add_history(bundle: Bundle, backend: Backend, since: float) -> Answer | None:
    try:
        answer, stamp = await ask_store(backend.store, Question(since, bundle.node))
    except PlatformError as error:
        bundle.missing["history"] = str(error)
        return None
    if answer.history.problems or not answer.history.head:
        why = "; ".join(answer.history.problems) or "no watch has recorded one here"
        bundle.missing["history"] = why
    bundle.history = history_table(answer, stamp)
    bundle.files["history.json"] = history_json(answer, stamp)
    return answer


def _add_state(bundle: Bundle, state: NodeState) -> None:
    answer, page = state.scrapes.agent_answer, state.scrapes.page
    bundle.gpus = gpus_of(state)
    bundle.problems = [
        f"{it.code}: {it.evidence}" for it in state.findings if it.code is not Code.UNDECIDED
    ]
    bundle.problems += [f"{it.check}: {it.described}" for it in state.judgement.degraded]
    bundle.versions = {"driver": driver_of(state), "VBIOS": vbios_of(state)}
    if received := state.scrapes.received:
        report = msgspec.to_builtins(received.report)
        bundle.files["agent-report.json"] = json.dumps(report, indent=2) + "\n"
        bundle.files["kernel.log"] = "".join(f"{it.text}\n" for it in received.report.kernel_lines)
    else:
        why = answer.reason if isinstance(answer, AgentUnreachable) else "the node has no agent"
        bundle.missing["the agent's report"] = why
    if not page:
        outage = state.scrapes.no_metrics
        bundle.missing["GPU metrics"] = outage.symptom.evidence if outage else "no exporter runs"


async def _add_evidence(bundle: Bundle, backend: Backend, state: NodeState) -> None:
    try:
        texts = await backend.platform.evidence(state.node)
    except PlatformError as error:
        texts = {"logs": f"({error})"}
    for title, text in texts.items():
        # Evidence that could not be read is its error in brackets.
        if text.startswith("(") and "\n" not in text and text.endswith(")"):
            bundle.missing[title] = text[1:-1]
        elif text:
            bundle.files[f"{title}.txt"] = text
    if not any(title.endswith(("log", "logs")) for title in texts):
        bundle.missing["logs"] = "they cannot be read from here. On the node, run `journalctl -b`"


async def _add_status(bundle: Bundle, backend: Backend, config: Config) -> None:
    try:
        overview = await read_overview(
            SavedState(backend.store), config, bundle.node, lambda _: None
        )
    except PlatformError as error:
        bundle.missing["the watch's status"] = str(error)
        return
    # The marks are not read here, and the watch's text would say that there are none.
    held = overview.ledger.held(bundle.node)
    overview = replace(overview, marks={bundle.node: ["in quarantine"]} if held else {})
    stamp = Stamps(time.time() - overview.now)
    bundle.files["status.txt"] = status_table(overview, stamp, bundle.node, whole=True)


def _add_from_incidents(bundle: Bundle, answer: Answer | None) -> None:
    """After a reboot, or for a lost GPU, only the history has the kernel's lines and the serial."""
    incidents = answer.incidents if answer else ()
    past = [it.gpu for it in reversed(incidents) if it.gpu.uuid]
    gpus = [it.completed(next(filter(it.is_same, past), it)) for it in bundle.gpus]
    bundle.gpus = gpus or [*{it.uuid: it for it in past}.values()]
    lines = [line for it in incidents for line in it.kernel_lines]
    lines += bundle.files.pop("kernel.log", "").splitlines()
    if lines:
        bundle.files["kernel.log"] = "".join(f"{it}\n" for it in dict.fromkeys(lines))
    else:
        bundle.missing["kernel lines"] = "no agent has reported one about a GPU"
    if not (bundle.gpus and all(it.serial for it in bundle.gpus)):
        bundle.missing["serial numbers"] = "some are unknown. On the node, run `nvidia-smi -q`"


def _secrets(config: Config) -> list[str]:
    """Return the credentials that we have sent. A server may have echoed or logged them."""
    access = scrape_access(config)
    scheme, _, value = access.headers.get("Authorization", "").partition(" ")
    password = base64.b64decode(value).partition(b":")[2] if scheme == "Basic" else b""
    return [value, password.decode(errors="replace"), (access.key or b"").decode()]


def _write(path: Path, data: bytes) -> None:
    try:
        with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            if path.is_file():
                path.chmod(0o600)
            file.write(data)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
