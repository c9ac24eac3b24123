"""Parses the kubelet's response to `v1.PodResourcesLister/List`.

Only strings in nested messages are needed, so the protobuf library is not loaded on every node.
"""

from collections import defaultdict
from collections.abc import Iterator

from msgspec import Struct

from gpuvigil.formats.text import UnreadableError

_VARINT, _LENGTH = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


class Claim(Struct, frozen=True):
    name: str
    namespace: str
    driver: str
    pool: str


class Allocation(Struct, frozen=True):
    pod: str
    namespace: str
    container: str
    device: str
    resource: str = ""
    claim: Claim | None = None


class _Message:
    def __init__(self, data: bytes) -> None:
        self._fields = defaultdict[int, list[bytes]](list)
        position = 0
        while position < len(data):
            tag, position = _varint(data, position)
            if tag & 7 == _VARINT:
                _, position = _varint(data, position)
            elif tag & 7 == _LENGTH:
                size, start = _varint(data, position)
                self._fields[tag >> 3].append(data[start : (position := start + size)])
            elif tag & 7 in _FIXED_SIZES:
                position += _FIXED_SIZES[tag & 7]
            else:
                raise UnreadableError("it is not a protobuf message")
        if position > len(data):
            raise UnreadableError("it is cut off")

    def messages(self, number: int) -> Iterator["_Message"]:
        return map(_Message, self._fields[number])

    def texts(self, number: int) -> list[str]:
        return [value.decode(errors="replace") for value in self._fields[number]]

    def text(self, number: int) -> str:
        return ["", *self.texts(number)][-1]


def read_allocations(data: bytes) -> list[Allocation]:
    """Parse the response. Raises UnreadableError."""
    return [
        allocation
        for pod in _Message(data).messages(1)
        for container in pod.messages(3)
        for allocation in _of_container(pod, container)
    ]


def _of_container(pod: _Message, container: _Message) -> Iterator[Allocation]:
    holder = pod.text(1), pod.text(2), container.text(1)
    for devices in container.messages(2):
        for device in devices.texts(2):
            yield Allocation(*holder, device, resource=devices.text(1))
    for dynamic in container.messages(5):
        for device_of_claim in dynamic.messages(4):
            driver, pool, device = map(device_of_claim.text, (2, 3, 4))
            claim = Claim(dynamic.text(2), dynamic.text(3), driver, pool)
            yield Allocation(*holder, device, claim=claim)


def _varint(data: bytes, position: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[position : position + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, position + count + 1
    raise UnreadableError("it is cut off")
