"""A large simulated fleet, in a process of its own."""

import asyncio
import multiprocessing
import resource
from contextlib import contextmanager

from gpuvigil.sim.exporter import SimExporter, serving
from gpuvigil.sim.gpu import gpus_of


@contextmanager
def simulated_fleet(size, has_check_fields=False):
    """The addresses of healthy 8-GPU exporters, named node-0 and up, that collect every 0.5 s."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.Process(
        target=_serve, args=(size, has_check_fields, theirs), daemon=True
    )
    process.start()
    theirs.close()
    try:
        yield ours.recv()
    finally:
        process.terminate()
        process.join()


def _serve(size, has_check_fields, pipe):
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    exporters = [SimExporter(f"node-{n}", gpus_of(f"node-{n}"), 0.5) for n in range(size)]
    for gpu in (gpu for exporter in exporters for gpu in exporter.gpus):
        gpu.has_check_fields = has_check_fields

    async def main():
        async with serving(exporters):
            pipe.send([exporter.address for exporter in exporters])
            await asyncio.Event().wait()

    asyncio.run(main())
