"""The fields beyond the default ones, and what the log says about a field that is not served."""

from pathlib import Path

import pynvml
import pytest

from gpuvigil.app.agent.page_setup import read_selection
from gpuvigil.core.errors import InputError
from gpuvigil.formats.metrics.fields import all_names, field_of
from gpuvigil.node.agent.metrics import missing_fields
from gpuvigil.node.agent.metrics.field_selection import nvml_sources
from gpuvigil.sim.gpu import H100
from tests.support.nvml.machine import GPU_IS_LOST, NOT_SUPPORTED, REMAP_FAILURE, UNKNOWN, Machine
from tests.support.waiting import eventually

DEV = "DCGM_FI_DEV_"
CRC = pynvml.NVML_FI_DEV_NVLINK_ERROR_DL_CRC
# Each counter's old name, its name in DCGM 4.6, and its name in NVML.
NVLINK_4 = [
    ("ERROR_DL_CRC", "CRC_ERROR_TOTAL", "ERROR_DL_CRC"),
    ("ERROR_DL_RECOVERY", "RECOVERY_TOTAL", "ERROR_DL_RECOVERY"),
    ("ERROR_DL_REPLAY", "REPLAY_TOTAL", "ERROR_DL_REPLAY"),
]
NVLINK_5 = [
    (f"COUNT_{old}", f"{new}_TOTAL", f"COUNT_{in_nvml}")
    for old, new, in_nvml in [
        ("RX_MALFORMED_PACKET_ERRORS", "RX_PACKET_MALFORMED", "MALFORMED_PACKET_ERRORS"),
        ("RX_BUFFER_OVERRUN_ERRORS", "RX_PACKET_DROPPED", "BUFFER_OVERRUN_ERRORS"),
        ("RX_ERRORS", "RX_ERROR", "RCV_ERRORS"),
        ("RX_REMOTE_ERRORS", "RX_REMOTE_ERROR", "RCV_REMOTE_ERRORS"),
        ("RX_GENERAL_ERRORS", "RX_GENERAL_ERROR", "RCV_GENERAL_ERRORS"),
        ("RX_SYMBOL_ERRORS", "RX_SYMBOL_ERROR", "SYMBOL_ERRORS"),
        ("TX_DISCARDS", "TX_DISCARD", "XMIT_DISCARDS"),
        ("EFFECTIVE_ERRORS", "EFFECTIVE_ERROR", "EFFECTIVE_ERRORS"),
        ("LOCAL_LINK_INTEGRITY_ERRORS", "INTEGRITY_ERROR", "LOCAL_LINK_INTEGRITY_ERRORS"),
        ("LINK_RECOVERY_EVENTS", "RECOVERY_EVENT", "LINK_RECOVERY_EVENTS"),
        ("LINK_RECOVERY_FAILED_EVENTS", "RECOVERY_FAILED", "LINK_RECOVERY_FAILED_EVENTS"),
        (
            "LINK_RECOVERY_SUCCESSFUL_EVENTS",
            "RECOVERY_SUCCESSFUL",
            "LINK_RECOVERY_SUCCESSFUL_EVENTS",
        ),
    ]
]
CONSTANTS = {
    "BANKS_REMAP_ROWS_AVAIL_MAX": 2549,
    "BANKS_REMAP_ROWS_AVAIL_HIGH": 5,
    "BANKS_REMAP_ROWS_AVAIL_PARTIAL": 3,
    "BANKS_REMAP_ROWS_AVAIL_LOW": 2,
    "BANKS_REMAP_ROWS_AVAIL_NONE": 1,
    "BANK_REMAP_AVAIL_LOW": 2,
    "APP_MEM_CLOCK": 2600,
    "MAX_MEM_CLOCK": 2700,
    "MAX_VIDEO_CLOCK": 1800,
    "POWER_MGMT_LIMIT_MIN": 200,
    "POWER_MGMT_LIMIT_MAX": 710,
    "POWER_MGMT_LIMIT_DEF": 690,
    "PCIE_CORRECTABLE_ERROR_TOTAL": pynvml.NVML_FI_DEV_PCIE_COUNT_CORRECTABLE_ERRORS,
}


@pytest.fixture
def serving(agent):
    """Start an agent with these fields. The temperature keeps every GPU on the page."""

    def start(machine, *names, gpus=None):
        names = (it if it.startswith("DCGM_") else DEV + it for it in ("GPU_TEMP", *names))
        Path("fields.csv").write_text("".join(f"{name}, gauge, x\n" for name in names))
        return agent(machine, "-f", "fields.csv").ready(gpus)

    return start


def by_gpu(running, name):
    return {int(labels["gpu"]): value for labels, value in running.rows(DEV + name)}


def lacking(running):
    """The log's lines about fields that a GPU lacks, as pairs of the GPUs and the fields."""
    middle = ": NVML has no value for these fields, so they are not served: "
    lines = (line[line.index("GPU") :] for line in running.log.splitlines() if middle in line)
    return [tuple(line.split(middle)) for line in lines]


def test_nvlink_errors_are_the_sum_of_all_links(tmp_path, serving):
    machine = Machine(tmp_path / "node", gpus=4)
    machine.set(1, nvlink=5)
    machine.set(2, links=0)
    machine.set(3, links=-NOT_SUPPORTED)
    expected = {}
    for gpu, counters in enumerate((NVLINK_4, NVLINK_5)):
        for place, (old, new, in_nvml) in enumerate(counters):
            field = getattr(pynvml, f"NVML_FI_DEV_NVLINK_{in_nvml}")
            machine.set_links(gpu, field, {0: place, 9: 300, 17: 5 << 32})
            total = {gpu: place + 300 + (5 << 32)}
            expected |= {f"NVLINK_{old}": total, f"NVLINK_{new}": total}
    running = serving(machine, *expected)
    assert {name: by_gpu(running, name) for name in expected} == expected
    assert running.own("field_failed") is None


def test_an_unsupported_link_is_skipped_but_a_failed_link_hides_the_sum(tmp_path, serving):
    machine = Machine(tmp_path / "node", gpus=4)
    machine.set_links(0, CRC, {0: -NOT_SUPPORTED, 1: 4, 2: 30})
    machine.set_links(1, CRC, dict.fromkeys(range(18), -NOT_SUPPORTED))
    machine.set_links(2, CRC, {0: 7, 5: -UNKNOWN})
    running = serving(machine, "NVLINK_ERROR_DL_CRC", "NVLINK_ERROR_DL_REPLAY")
    assert by_gpu(running, "NVLINK_ERROR_DL_CRC") == {0: 34, 3: 0}
    assert by_gpu(running, "NVLINK_ERROR_DL_REPLAY") == dict.fromkeys(range(4), 0)
    failed = [(it["gpu"], it["field"]) for it, _ in running.rows("gpuvigil_agent_field_failed")]
    assert failed == [("2", f"{DEV}NVLINK_ERROR_DL_CRC")]
    assert lacking(running) == [(f"GPU 1 ({H100})", f"{DEV}NVLINK_ERROR_DL_CRC")]


def test_modes_banks_and_limits(tmp_path, serving):
    machine = Machine(tmp_path / "node", gpus=3)
    machine.set(0, full_banks=1)
    machine.set(1, compute_mode=pynvml.NVML_COMPUTEMODE_PROHIBITED, persistence=0, full_banks=1)
    machine.set(2, compute_mode=pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS)
    machine.misbehave(NOT_SUPPORTED, 2, "nvmlDeviceGetRowRemapperHistogram")
    running = serving(machine, "COMPUTE_MODE", "GPU_PERSISTENCE_MODE", "MINOR_NUMBER", *CONSTANTS)
    assert by_gpu(running, "COMPUTE_MODE") == {0: 0, 1: 1, 2: 2}
    assert by_gpu(running, "GPU_PERSISTENCE_MODE") == {0: 1, 1: 0, 2: 1}
    assert by_gpu(running, "MINOR_NUMBER") == {0: 2, 1: 1, 2: 0}
    assert {name: by_gpu(running, name)[0] for name in CONSTANTS} == CONSTANTS
    assert by_gpu(running, "BANKS_REMAP_ROWS_AVAIL_NONE") == {0: 1, 1: 1}


def test_each_mig_instance_has_its_own_bar1(tmp_path, serving):
    machine = Machine(tmp_path / "node", gpus=2)
    machine.set(1, mig=2)
    running = serving(machine, "BAR1_TOTAL", "BAR1_FREE")
    assert [value for _, value in running.rows(f"{DEV}BAR1_TOTAL")] == [131072, 16384, 16384]
    assert [value for _, value in running.rows(f"{DEV}BAR1_FREE")] == [131070, 16381, 16380]


def test_equal_gpus_share_one_line_that_names_only_requested_fields(machine, serving):
    machine.misbehave(NOT_SUPPORTED, function="nvmlDeviceGetFanSpeed")
    for gpu in range(8):
        machine.set_field(gpu, REMAP_FAILURE, -NOT_SUPPORTED)
    running = serving(machine, "FAN_SPEED", "NVLINK_RX_ERROR_TOTAL")
    running.sample()
    assert lacking(running) == [
        (f"GPUs 0, 1, 2, 3, 4, 5, 6, 7 ({H100})", f"{DEV}FAN_SPEED, {DEV}NVLINK_RX_ERROR_TOTAL")
    ]


def test_a_computed_field_is_named_and_not_the_field_behind_it(tmp_path, serving):
    machine = Machine(tmp_path / "node", gpus=1)
    for name in ("Event", "Throttle"):
        machine.misbehave(NOT_SUPPORTED, function=f"nvmlDeviceGetCurrentClocks{name}Reasons")
    running = serving(machine, "DCGM_EXP_CLOCK_EVENTS_COUNT")
    assert running.rows("DCGM_EXP_CLOCK_EVENTS_COUNT") == []
    assert lacking(running) == [(f"GPU 0 ({H100})", "DCGM_EXP_CLOCK_EVENTS_COUNT")]


def test_a_gpu_in_mig_mode_has_the_fields_of_its_instances(tmp_path, serving):
    machine = Machine(tmp_path / "node", gpus=2)
    machine.set(1, mig=2)
    machine.misbehave(NOT_SUPPORTED, 1, "nvmlGpmSampleGet")
    running = serving(machine, "GPU_UTIL", "DCGM_FI_PROF_SM_ACTIVE")
    assert lacking(running) == [(f"GPU 1 ({H100}, in MIG mode)", f"{DEV}GPU_UTIL")]
    # Two steps, because the fake can change in the middle of a sample and a real GPU cannot.
    machine.misbehave(NOT_SUPPORTED, 0, "nvmlDeviceGetUtilizationRates")
    running.sample()
    assert len(lacking(running)) == 1
    machine.set(0, mig=1)
    eventually(lambda: len(lacking(running)) == 2)
    assert lacking(running)[1] == (f"GPU 0 ({H100}, in MIG mode)", f"{DEV}GPU_UTIL")


def test_a_failure_is_not_logged_as_a_field_that_the_gpu_lacks(tmp_path, serving):
    machine = Machine(tmp_path / "node", gpus=2)
    machine.set(gpm=0)
    machine.misbehave(UNKNOWN, 0, "nvmlGpmQueryDeviceSupport")
    machine.misbehave(GPU_IS_LOST, 1, "nvmlDeviceGetTemperature")
    running = serving(machine, "DCGM_FI_PROF_SM_ACTIVE", gpus=1)
    assert lacking(running) == []
    machine.misbehave(None, 1, "nvmlDeviceGetTemperature")
    assert eventually(lambda: lacking(running)) == [(f"GPU 1 ({H100})", "DCGM_FI_PROF_SM_ACTIVE")]


def test_each_reason_to_leave_a_field_out_has_its_own_line(caplog):
    path = Path("f.csv")
    path.write_text(
        "DCGM_FI_DEV_GPU_TEMP, gauge\n"
        "DCGM_FI_DEV_GPU_TMEP, gauge\n"
        "dcgm_fi_dev_power_useage, gauge\n"
        "DCGM_OUR_OWN_THING, gauge\n"
        "DCGM_FI_DEV_NVSWITCH_TEMPERATURE_CURRENT, gauge\n"
        "DCGM_FI_DEV_BOARD_SERIAL, gauge\n"
        "DCGM_FI_DEV_VBIOS_VERSION, label\n"
        "DCGM_EXP_P2P_STATUS, gauge\n"
        "dcgm_pcie_tx_throughput, counter\n"
        "DCGM_FI_DEV_XID_ERRORS, label\n"
    )
    assert len(read_selection(path).counters) == 2
    unknown = "is not a known DCGM field, so it is not served."
    assert [message.removeprefix("f.csv: ") for message in caplog.messages] == [
        f"DCGM_FI_DEV_GPU_TMEP {unknown} Did you mean DCGM_FI_DEV_GPU_TEMP?",
        f"dcgm_fi_dev_power_useage {unknown} Did you mean DCGM_FI_DEV_POWER_USAGE?",
        f"DCGM_OUR_OWN_THING {unknown} Check its spelling.",
        "these fields need DCGM, so they are not served. Remove them, or use dcgm-exporter: "
        "DCGM_FI_DEV_NVSWITCH_TEMPERATURE_CURRENT, DCGM_EXP_P2P_STATUS, dcgm_pcie_tx_throughput",
        'these fields are text, not numbers, so they are not served. Set their type to "label": '
        "DCGM_FI_DEV_BOARD_SERIAL",
        'these fields cannot be labels, so they are not served. Set their type to "gauge": '
        "DCGM_FI_DEV_XID_ERRORS",
    ]


def test_the_nearest_name_is_also_logged_when_the_agent_cannot_start(caplog):
    path = Path("f.csv")
    path.write_text("DCGM_FI_DEV_FB_USD, gauge\n")
    with pytest.raises(InputError, match="no metric that NVML can give"):
        read_selection(path)
    assert "Did you mean DCGM_FI_DEV_FB_USED?" in caplog.text


def test_the_list_of_names_is_not_read_when_all_fields_are_served(monkeypatch, caplog):
    monkeypatch.setattr(missing_fields, "all_names", lambda: pytest.fail("the list was read"))
    path = Path("f.csv")
    path.write_text("DCGM_FI_DEV_FB_USED, gauge\n")
    assert not read_selection(path).left_out
    assert not caplog.messages


def test_the_list_of_names_has_every_field_that_is_served():
    names = all_names()
    assert nvml_sources().keys() <= names
    assert set(filter(None, map(field_of, names))) <= names
