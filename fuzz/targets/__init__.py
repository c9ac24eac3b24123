"""Every target, by name. None opens a socket or looks up a name."""

from fuzz.target import Target
from fuzz.targets import documents, files, logs, pages, settings, slurm, tools, wire

TARGETS = {
    name: value
    for module in (pages, logs, settings, files, wire, documents, slurm, tools)
    for name, value in vars(module).items()
    if isinstance(value, Target)
}
