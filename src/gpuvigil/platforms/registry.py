"""The list of platforms."""

import os

from gpuvigil.config.fleet import Config
from gpuvigil.platforms.backend import BackendFactory
from gpuvigil.platforms.kubernetes import backend as kubernetes
from gpuvigil.platforms.local import backend as local
from gpuvigil.platforms.slurm import backend as slurm
from gpuvigil.platforms.static import backend as static

_FACTORIES: tuple[BackendFactory, ...] = (slurm, kubernetes, static, local)


def factory_for(config: Config) -> BackendFactory:
    """Return the first platform that the settings and this host call for."""
    return next(it for it in _FACTORIES if it.detect(config, os.environ))
