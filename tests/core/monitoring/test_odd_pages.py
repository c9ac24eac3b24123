"""Pages that can be read, but do not show that each GPU is monitored and healthy."""

from dataclasses import replace

import pytest

from gpuvigil.core.model.findings import Code
from gpuvigil.core.model.scrape import LAST_XID, RECOVERY_ACTION
from gpuvigil.core.monitoring.value_ranges import GPU_TEMP, has_only_zeros
from gpuvigil.formats.metrics.page import read_page
from gpuvigil.sim.gpu import gpus_of
from tests.support.virtual import exporter, run, until

GPUS = gpus_of("node-a")
HEALTHY = exporter(GPUS)


def with_gpu_2(**changes):
    return exporter([replace(gpu, **changes) if gpu.index == 2 else gpu for gpu in GPUS])


def test_a_page_that_prometheus_drops():
    outcome = run(lambda now: HEALTHY(now) + b'DCGM_FI_DEV_NAME{gpu="0"} NVIDIA H100\n')
    assert (outcome.report.verdict, outcome.problems) == ("failing", [(Code.PAGE_REJECTED, None)])
    assert "DCGM_FI_DEV_NAME" in outcome.node.findings[0].evidence


@pytest.mark.parametrize(("action", "is_fault"), [(0, False), (1, True), (2, True), (3, False)])
def test_the_recovery_action(action, is_fault):
    gpus = [replace(it, overrides=((RECOVERY_ACTION, action * (it.index == 2)),)) for it in GPUS]
    outcome = run(exporter(gpus))
    assert outcome.problems == [(Code.XID, GPUS[2].uuid)] * is_fault


def test_an_impossible_value_is_a_note_and_a_finding_only_if_it_lasts():
    hot = with_gpu_2(overrides=((GPU_TEMP, 65535),))
    spike, lasting = run(until(0.5, hot, HEALTHY)), run(hot)
    assert (spike.problems, spike.notes) == ([], [Code.VALUE_IMPOSSIBLE])
    assert lasting.problems == [(Code.VALUE_WRONG, GPUS[2].uuid)]


@pytest.mark.parametrize("xid", [0, 120])
def test_a_gpu_with_only_its_xid_row_is_not_monitored(xid):
    others = frozenset(GPUS[2].read(0)) - {LAST_XID}
    outcome = run(with_gpu_2(lost_fields=others, overrides=((LAST_XID, xid),)), expected=None)
    assert outcome.problems == [(Code.GPU_MISSING, GPUS[2].uuid)]
    assert outcome.node.gpus.exported == 7


@pytest.mark.parametrize("label", ["nvlink", "nvswitch"])
def test_a_pods_label_hides_no_gpu(label):
    def page(now):
        return HEALTHY(now).replace(b'"} ', b'",pod="train",%b="true"} ' % label.encode())

    assert run(page).report.verdict == "ok"


def test_mig_instances_with_no_memory_figures_get_a_note():
    memory = {field for field in GPUS[0].read(0) if "_FB_" in field}
    gpus = [replace(gpu, mig_instances=2, lost_fields=memory) for gpu in GPUS]
    assert run(exporter(gpus)).notes == [Code.MIG_MEMORY_MISSING]


def page_of(*gpus):
    rows = (
        f'DCGM_FI_DEV_{field}{{gpu="{index}",UUID="GPU-{index}"}} {value}\n'
        for index, values in enumerate(gpus)
        for field, value in values.items()
    )
    return read_page("".join(rows).encode())


def test_a_total_beside_zeros_does_not_make_them_right():
    zeros = {"GPU_TEMP": 0, "SM_CLOCK": 0, "FB_FREE": 0, "FB_USED": 0, "FB_TOTAL": 81559}
    page = page_of(zeros, zeros | {"FB_FREE": 81559})
    assert [has_only_zeros(it.values) for it in page.gpus.values()] == [True, False]


def test_fillers_beside_an_xid_row_monitor_nothing():
    page = page_of({"XID_ERRORS": 119, "VGPU_LICENSE_STATUS": 0}, {"XID_ERRORS": 119, "FB_USED": 0})
    assert ([*page.xid_only], [*page.gpus]) == (["GPU-0"], ["GPU-1"])


def test_a_row_with_no_value_is_cut_off_only_at_the_end():
    assert "has no value" in page_of({"VGPU_INSTANCE_IDS": "", "GPU_TEMP": 40}).rejected
    assert "cut off" in page_of({"GPU_TEMP": 40, "FB_USED": ""}).reason
