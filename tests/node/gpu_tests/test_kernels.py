import subprocess
from itertools import product

import pytest

from gpuvigil.node.gpu_tests.kernels import BLOCKS, PTX, THREADS, expected_words, pattern
from tests.support.cuda.ptx import run_thread
from tests.support.nvml.build import packaged

SOURCE, BASE, COUNTER, KEY = PTX.read_text(), 0x7F00_0000_0000, 64, 0x55555555


@pytest.mark.parametrize("version", [50, 60, 70, 75, 80, 86, 89, 90, 100, 103, 120, 121])
def test_nvidias_assembler_accepts_them(version):
    ptxas = packaged("nvidia-cuda-nvcc-cu12", "ptxas")
    done = subprocess.run([ptxas, f"-arch=sm_{version}", "-v", PTX], capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("Compiling entry function")) == (0, 3), done.stderr


def launch(kernel, memory, *arguments):
    for block, thread in product(range(3), range(4)):
        run_thread(SOURCE, kernel, arguments, memory, block, thread, 3, 4)


def test_fill_writes_each_word_and_verify_counts_the_changed_ones():
    launch("fill", memory := {}, BASE, 50, KEY)
    assert memory == {BASE + 4 * index: pattern(index, KEY) for index in range(50)}
    memory[COUNTER] = 0
    launch("verify", memory, BASE, 50, KEY, COUNTER)
    assert memory[COUNTER] == 0
    memory[BASE] ^= 1
    memory[BASE + 4 * 49] ^= 1 << 31
    launch("verify", memory, BASE, 50, KEY, COUNTER)
    assert memory[COUNTER] == 2


def test_the_pattern_goes_on_past_16_gib():
    run_thread(SOURCE, "fill", (BASE, 1 << 35, KEY), memory := {}, 1, 5, 1 << 24, 1024)
    indexes = (1029, 1029 + (1 << 34))
    assert memory == {BASE + 4 * index: pattern(index, KEY) for index in indexes}
    assert len({*memory.values()}) == 2


def test_compute_gives_the_expected_words():
    expected = expected_words()
    for block, thread in ((0, 0), (1, 77), (BLOCKS - 1, THREADS - 1)):
        run_thread(SOURCE, "compute", (BASE,), memory := {}, block, thread, BLOCKS, THREADS)
        assert memory == {BASE + 4 * (block * THREADS + thread): expected[thread]}
