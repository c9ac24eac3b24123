"""Reads the stored history, and formats the answer of `gpuvigil history`."""

import time

from gpuvigil.config.fleet import Config
from gpuvigil.core.history.query import Answer, Question, answer, check_names
from gpuvigil.core.interfaces import Store
from gpuvigil.platforms.registry import factory_for
from gpuvigil.report.history.data import history_csv, history_json
from gpuvigil.report.history.table import history_table
from gpuvigil.report.times import Stamps
from gpuvigil.storage.history_json import load_history


async def ask(config: Config, question: Question) -> tuple[Answer, Stamps]:
    async with factory_for(config).open_saved_state(config) as saved:
        found, stamp = await ask_store(saved.store, question)
    check_names(found.history, question)
    return found, stamp


async def ask_store(store: Store, question: Question) -> tuple[Answer, Stamps]:
    """Raises PlatformError if the store cannot be reached."""
    now = (await store.load()).time or time.time()
    return answer(await load_history(store, now), question, now), Stamps(time.time() - now)


def formatted(found: Answer, stamp: Stamps, form: str, whole: bool) -> str:
    if form == "html":
        from gpuvigil.report.html import render_history

        return render_history(found, stamp)
    if form == "table":
        return history_table(found, stamp, whole)
    return (history_json if form == "json" else history_csv)(found, stamp)
