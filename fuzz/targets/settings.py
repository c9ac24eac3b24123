"""What people type, or keep in files and manifests."""

import math
from contextlib import suppress

from yarl import URL

from fuzz.target import received, target, typed
from gpuvigil.clients.access import Access
from gpuvigil.clients.repeated_get import RepeatedGet
from gpuvigil.core.errors import InputError
from gpuvigil.formats.address import agent_beside, base_url, exporter_url
from gpuvigil.formats.duration import parse_duration
from gpuvigil.formats.kubernetes.pods import Container, Variable
from gpuvigil.formats.metrics.counters import TYPES, read_counters
from gpuvigil.formats.metrics.devices import parse_devices
from gpuvigil.formats.quantity import parse_quantity
from gpuvigil.formats.target_list import read_target_list
from gpuvigil.formats.text import UnreadableError
from gpuvigil.platforms.kubernetes.discovery import exporter_spec as spec_reader


@target("node-1", "127.0.0.1:9400", "::1", "https://[fe80::1%lo]:1/api/v1/query?a=b", "büro.test/m")
def address(data):
    """The URL is canonical, and both HTTP clients take it."""
    try:
        url = exporter_url(typed(data), "http", 9400)
    except InputError:
        return None
    assert exporter_url(url, "https", 1) == url
    assert URL(base_url(typed(data), "http")).host == URL(url).host
    assert URL(agent_beside(url, 9402).url).host == URL(url).host
    RepeatedGet.prepare(url, ("127.0.0.1", 1), Access(), {})
    return url


@target("host,gpus\nnode-1,8\n'node-2:9400' gpus=4 # spare\r\n\nhttp://[::1]/m;“2”\n")
def target_list(data):
    with suppress(UnreadableError):
        entries = list(read_target_list(data))
        assert [it.line for it in entries] == sorted({it.line for it in entries})
        assert not any("\n" in it.target for it in entries)
        return entries


@target("500ms", "1h 1m30.5s", ".5d")
def duration(data):
    with suppress(InputError):
        seconds = parse_duration(typed(data))
        assert 0 <= seconds < math.inf
        if seconds:
            assert math.isclose(parse_duration(typed(data).strip() * 2), 2 * seconds)
        return seconds


@target("512Mi", "1.5 GB", "1e9", "250m")
def quantity(data):
    amount = parse_quantity(typed(data))
    assert amount is None or 0 <= amount < math.inf
    return amount


@target("f", "g:0,2-4+i:1")
def devices(data):
    """What leaves a GPU out must say so, or the agent would count that GPU as missing."""
    with suppress(InputError):
        chosen = parse_devices(typed(data))
        assert chosen.is_restricted or all(chosen.shows_gpu(index, False) for index in range(16))
        return chosen


@target(
    "# A comment\nDCGM_FI_DEV_GPU_TEMP, gauge, In C.\nDCGM_FI_DRIVER_VERSION, label, Driver\n",
    'Field;Type\r\n"dcgm_power_usage";"summary";"In\nW"\r\n;DCGM_EXP_XID_ERRORS_COUNT;counter\r\n',
)
def counters(data):
    """Whatever is accepted can be served as a valid page."""
    with suppress(UnreadableError):
        found, _ = read_counters(received(data))
        assert len({it.name for it in found}) == len(found)
        for it in found:
            assert it.name.isascii()
            assert it.name.isidentifier()
            assert it.type in TYPES
            assert "\n" not in it.help
        return found


@target(
    ":9400\0dcgm-exporter\0--address=$(A)\0-c\x005000\0-r\0localhost:5555\0-d\0g:0,2-4",
    "[::1]:1\0bash\0-ec\0sleep 1; dcgm-exporter -a ${A} \\\n --collect-interval '30000'",
)
def exporter_spec(data):
    """The input is a variable's value and then the command, with NULs between them."""
    value, *command = received(data).split("\0")
    container = Container("exporter", command=tuple(command), env=(Variable("A", value),))
    spec = spec_reader.exporter_spec(container)
    assert 0 < spec.port < 65536
    assert spec.collect_interval is None or 0 < spec.collect_interval < math.inf
    assert spec.chosen_gpus is None or spec.is_restricted
    return spec != spec_reader.ExporterSpec()
