import pytest

from gpuvigil.core.model.gpu_name import GpuName

GPU = GpuName("3", "GPU-ab12", "0000:1b:00", "gpu-4")


@pytest.mark.parametrize("text", ["3", "gpu-AB12", "ab12", "1B:00.0", "00000000:1B:00.0", "gpu-4"])
def test_each_name_of_a_gpu_matches(text):
    assert GPU.matches(text)


@pytest.mark.parametrize("text", ["", "4", "gpu-3", "GPU-ab1", "0001:1b:00", "1b"])
def test_no_other_text_matches(text):
    assert not GPU.matches(text)
    assert not GpuName().matches(text)
