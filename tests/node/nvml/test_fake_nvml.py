"""The fake is compiled against NVIDIA's header, and the agent reads it through pynvml's structs."""

import ctypes
import subprocess

import pynvml

from tests.support.nvml.build import compile_c

STRUCTS = {
    "nvmlPciInfo_t": pynvml.nvmlPciInfo_t,
    "nvmlMemory_t": pynvml.c_nvmlMemory_t,
    "nvmlMemory_v2_t": pynvml.c_nvmlMemory_v2_t,
    "nvmlBAR1Memory_t": pynvml.c_nvmlBAR1Memory_t,
    "nvmlRowRemapperHistogramValues_t": pynvml.c_nvmlRowRemapperHistogramValues,
    "nvmlUtilization_t": pynvml.c_nvmlUtilization_t,
    "nvmlProcessInfo_t": pynvml.c_nvmlProcessInfo_v3_t,
    "nvmlProcessUtilizationSample_t": pynvml.c_nvmlProcessUtilizationSample_t,
    "nvmlFieldValue_t": pynvml.c_nvmlFieldValue_t,
    "nvmlValue_t": pynvml.c_nvmlValue_t,
    "nvmlEventData_t": pynvml.c_nvmlEventData_t,
    "nvmlGpmSupport_t": pynvml.c_nvmlGpmSupport_t,
    "nvmlGpmMetric_t": pynvml.c_nvmlGpmMetric_t,
    "nvmlGpmMetricsGet_t": pynvml.c_nvmlGpmMetricsGet_t,
    "nvmlEccSramErrorStatus_v1_t": pynvml.c_nvmlEccSramErrorStatus_v1_t,
    "nvmlGpuFabricInfo_t": pynvml.c_nvmlGpuFabricInfo_t,
    "nvmlGpuFabricInfo_v2_t": pynvml.c_nvmlGpuFabricInfo_v2_t,
    "nvmlGridLicensableFeatures_t": pynvml.c_nvmlGridLicensableFeatures_v4_t,
}


def test_both_sides_lay_the_structs_out_alike(tmp_path):
    snapshot = {f"sizeof({name})": ctypes.sizeof(struct) for name, struct in STRUCTS.items()}
    for name, struct in STRUCTS.items():
        snapshot |= {
            f"offsetof({name}, {it})": getattr(struct, it).offset for it, *_ in struct._fields_
        }
    prints = "".join(f'printf("%zu\\n", {expression});' for expression in snapshot)
    includes = "".join(f"#include <{name}.h>\n" for name in ("nvml", "stddef", "stdio"))
    (tmp_path / "layout.c").write_text(f"{includes}int main(void) {{ {prints} }}")
    compile_c(tmp_path / "layout.c", tmp_path / "layout")
    printed = subprocess.check_output([tmp_path / "layout"]).split()
    assert dict(zip(snapshot, map(int, printed), strict=True)) == snapshot
