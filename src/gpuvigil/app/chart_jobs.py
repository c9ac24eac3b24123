"""Runs the two commands that the Helm chart needs: `certificate` and `uninstall`."""

from collections.abc import Callable
from pathlib import Path

from gpuvigil.config.fleet import KubernetesConfig
from gpuvigil.core.errors import InputError
from gpuvigil.platforms.kubernetes.actions.certificate import ensure_certificate
from gpuvigil.platforms.kubernetes.actions.uninstall import Uninstall
from gpuvigil.platforms.kubernetes.backend import open_api


async def write_certificate(config: KubernetesConfig, folder: Path) -> None:
    assert config.namespace
    async with open_api(config) as (api, _):
        files = await ensure_certificate(api, config.namespace)
    for name, data in files.items():
        try:
            (folder / name).write_bytes(data)
        except OSError as error:
            raise InputError(f"cannot write {folder / name}: {error.strerror}") from None


async def run_uninstall(
    config: KubernetesConfig,
    fleet: str,
    timeout: float,
    remove_marks: bool,
    say: Callable[[str], None],
) -> bool:
    """Return False if a mark could not be removed."""
    assert config.namespace
    async with open_api(config) as (api, _):
        return await Uninstall(api, config.namespace, fleet, say).run(timeout, remove_marks)
