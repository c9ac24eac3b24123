"""Compiles the fake NVML and the fake libcuda, once for each variant."""

import atexit
import shutil
import subprocess
import tempfile
from functools import cache
from importlib.metadata import files
from pathlib import Path


@cache
def _folder():
    folder = tempfile.mkdtemp(prefix="fake-nvml-")
    atexit.register(shutil.rmtree, folder)
    return Path(folder)


def packaged(package, name):
    return next(file for file in files(package) if file.name == name).locate()


def compile_c(source, output, *flags):
    strict = ("-Wall", "-Werror", "-Wno-deprecated-declarations")
    include = ("-isystem", packaged("nvidia-nvml-dev", "nvml.h").parent)
    subprocess.run(["cc", *strict, *include, *flags, "-o", output, source], check=True)


@cache
def library(version, lacking=()):
    """`lacking` names the functions that an older driver does not have."""
    output = _folder() / "-".join((version, *lacking))
    script = output.with_name(f"{output.name}.map")
    script.write_text(f"{{ local: {'; '.join(('_none', *lacking))}; }};")
    compile_c(
        Path(__file__).with_name("fake.c"),
        output,
        *("-shared", "-fPIC", f'-DVERSION="{version}"'),
        f"-Wl,-soname,libnvidia-ml.so.1,--version-script={script}",
    )
    return output


@cache
def cuda_library():
    compile_cuda(output := _folder() / "cuda")
    return output


def compile_cuda(output, *sources):
    headers = packaged("nvidia-cuda-runtime-cu12", "cuda.h").parent
    flags = "-shared", "-fPIC", "-O1", "-Wl,-soname,libcuda.so.1", "-isystem", headers
    compile_c(Path(__file__).parents[1] / "cuda/fake.c", output, *flags, *sources)
