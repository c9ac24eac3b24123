"""The source of the kernels, and the values that they must give."""

from array import array
from pathlib import Path

PTX = Path(__file__).with_name("kernels.ptx")
BLOCKS, THREADS = 2048, 256
_WORD = 0xFFFFFFFF


def pattern(index: int, key: int) -> int:
    return ((index * 0x9E3779B1 + (index >> 32)) ^ key) & _WORD


def expected_words() -> "array[int]":
    """Return what each block of `compute` writes."""
    words = array("I")
    for value in range(THREADS):
        total = 0
        for _ in range(256):
            value = (value * 1664525 + 1013904223) & _WORD
            total += (value & 255) * (value >> 24)
        words.append(value ^ total)
    return words
