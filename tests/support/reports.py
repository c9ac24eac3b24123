"""Reports for the renderers to show."""

from dataclasses import replace

from gpuvigil.core.checks.signals import REMAPPED_ROWS
from gpuvigil.core.model.scrape import GPU_UTIL, ROW_REMAP_FAILURE, Failure
from gpuvigil.sim.gpu import SimGpu, gpus_of
from tests.support.virtual import exporter, run

HOSTILE = "<img src=x onerror=document.title=1>'\"\x1b[2J\x9b\u202e[red]{{7*7}}"


def mixed_report(healthy=3):
    def one_is(name, **changes):
        gpus = gpus_of(name)
        return exporter([*gpus[:7], replace(gpus[7], **changes)], every=1)

    scripts = {f"ok-{number}": exporter(gpus_of(f"ok-{number}"), 1) for number in range(healthy)}
    scripts |= {
        "empty-1": lambda _: b"",
        "empty-2": lambda _: b"",
        "locked": lambda _: Failure.of_status(401),
        "frozen": one_is("frozen", frozen=True),
        "gappy": one_is("gappy", lost_fields={GPU_UTIL}),
        "worn": one_is("worn", overrides=((ROW_REMAP_FAILURE, 1),)),
        "worn-out": one_is("worn-out", overrides=((REMAPPED_ROWS, 500),)),
        "virtual": one_is("virtual", model="GRID", virtual=True, busy=False),
    }
    return run(scripts).report


def hostile_report():
    gpu = SimGpu("a", 0, model=HOSTILE, overrides=((ROW_REMAP_FAILURE, 1),))

    def page(now):
        return exporter([gpu], 1)(now).replace(b'gpu="0"', b'gpu="<b>\x1b[5m"')

    return run({HOSTILE: page, "junk": lambda _: HOSTILE.encode()}, expected=1).report
