"""The largest ledger, in real ConfigMaps."""

import asyncio
import time

import pytest

from gpuvigil.config.fleet import KubernetesConfig
from gpuvigil.platforms.kubernetes.backend import open_api
from gpuvigil.platforms.kubernetes.state.store import ConfigMapStore
from gpuvigil.storage.ledger_client import LedgerClient
from tests.support.large_ledger import large_ledger

pytestmark = pytest.mark.xdist_group("quarantine")


def test_it_is_read_back_whole(plane):
    async def main():
        async with open_api(KubernetesConfig(plane.kubeconfig), 60) as (api, _):
            await LedgerClient(ConfigMapStore(api, "default", "big")).change(lambda _: ledger)
            return await LedgerClient(ConfigMapStore(api, "default", "big")).read()

    ledger = large_ledger(time.time())
    try:
        is_the_same = asyncio.run(main()) == ledger
    finally:
        plane.clear()
    assert is_the_same
