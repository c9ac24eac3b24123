"""An API server client that keeps working when the server restarts."""

import asyncio
import json
import ssl
from contextlib import suppress
from http.client import HTTPException

import aiohttp

_LONGEST_OUTAGE = 120
_RETRY = 0.1


async def insist(plane, method, path, body=None):
    """None if there is no such object, or if the object to create is there."""
    async with asyncio.timeout(_LONGEST_OUTAGE):
        while True:
            try:
                return await asyncio.to_thread(plane.call, method, path, body)
            except (OSError, HTTPException) as error:
                if any(f'"reason":"{it}"' in str(error) for it in ("NotFound", "AlreadyExists")):
                    return None
            await asyncio.sleep(_RETRY)


async def follow(plane, path, on_change):
    """Calls `on_change(before, after)` for each object, with None for one that is not there."""
    known = {}

    def note(uid, after):
        before = known.pop(uid, None)
        if after:
            known[uid] = after
        on_change(before, after)

    async with aiohttp.ClientSession(
        plane.server,
        connector=aiohttp.TCPConnector(ssl=ssl.create_default_context(cafile=plane.ca_file)),
        headers={"Authorization": f"Bearer {plane.token}"},
        timeout=aiohttp.ClientTimeout(),
        raise_for_status=True,
    ) as session:
        while True:
            with suppress(aiohttp.ClientError):
                await _list_and_watch(session, path, known, note)
            await asyncio.sleep(_RETRY)


async def _list_and_watch(session, path, known, note):
    async with session.get(path) as response:
        listing = await response.json()
    present = {it["metadata"]["uid"]: it for it in listing["items"]}
    for uid in [*known.keys() - present.keys(), *present]:
        note(uid, present.get(uid))
    query = {"watch": "true", "resourceVersion": listing["metadata"]["resourceVersion"]}
    async with session.get(path, params=query) as response:
        async for line in response.content:
            event = json.loads(line)
            if event["type"] == "ERROR":
                return
            it = event["object"]
            note(it["metadata"]["uid"], None if event["type"] == "DELETED" else it)
