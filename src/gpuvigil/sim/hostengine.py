"""A simulated DCGM hostengine, as a real TCP server that speaks its protocol."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

from gpuvigil.clients.hostengine import COMMAND, DEVICES, FRAME, MAGIC, NVML_NOT_LOADED
from gpuvigil.sim.gpu import SimGpu


@dataclass
class SimHostengine:
    gpus: list[SimGpu] | None = None
    """None if it has no NVML. It still listens."""
    before_4_5: bool = True
    """Those versions give an error without NVML, and later ones an empty list."""
    hung: bool = False
    address: tuple[str, int] = ("127.0.0.1", 0)
    """A port of 0 is filled in once it listens."""

    async def listen(self) -> asyncio.Server:
        server = await asyncio.start_server(self._answer, *self.address)
        self.address = server.sockets[0].getsockname()
        return server

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            with suppress(asyncio.IncompleteReadError, ConnectionError):
                while True:
                    frame = await reader.readexactly(FRAME.size)
                    magic, _, size, _, _ = FRAME.unpack(frame)
                    if magic != MAGIC:
                        return
                    command = (await reader.readexactly(size))[: COMMAND.size]
                    if not self.hung:
                        writer.write(frame + command + self._devices())
        finally:
            writer.close()

    def _devices(self) -> bytes:
        ids = [gpu.index for gpu in self.gpus or ()]
        result = NVML_NOT_LOADED if self.gpus is None and self.before_4_5 else 0
        return DEVICES.pack(1, *ids, *[0] * (32 - len(ids)), len(ids), result)
