"""The fuzz targets on their seeds, and each input that once broke a parser."""

import asyncio

import pytest

from fuzz.targets import TARGETS
from gpuvigil.app.agent.web_config import load_web_config
from gpuvigil.clients.hostengine import ask_hostengine
from gpuvigil.config.healthcheck import read_settings
from gpuvigil.core.errors import InputError
from gpuvigil.formats.address import exporter_url
from gpuvigil.formats.kubernetes.pods import Container
from gpuvigil.formats.metrics.page import parse
from gpuvigil.formats.text import UnreadableError
from gpuvigil.platforms.kubernetes.client.kubeconfig import load_kubeconfig
from gpuvigil.platforms.kubernetes.discovery.exporter_spec import ExporterSpec, exporter_spec


@pytest.mark.parametrize("name", TARGETS)
def test_each_seed_is_understood(name):
    """Fuzzing from a seed that is refused at once would hardly get into the parser."""
    target = TARGETS[name]
    assert target.seeds
    assert [seed for seed in target.seeds if not target.check(seed)] == []


@pytest.mark.parametrize("rest", ['UUID="GPU-b"} \n6', 'UUID="GPU-b"} \r\n -6', "6"])
def test_a_broken_row_with_only_a_number_left_is_no_reading(rest):
    page = "".join(
        f'# HELP {name}\n{name}{{UUID="GPU-a"}} 41\n{name}{{{second_row}\n'
        for name, second_row in (("DCGM_A", 'UUID="GPU-b"} 42'), ("DCGM_B", rest))
    )
    with pytest.raises(UnreadableError, match="cut off"):
        parse(page)


def test_an_ipv6_zone_that_no_url_can_hold():
    with pytest.raises(InputError):
        exporter_url("httx[80::1%::lhttx[80::o]:1/b", "http", 9400)
    assert exporter_url("fe80::1%eth0", "http", 9400) == "http://[fe80::1%eth0]:9400/metrics"


@pytest.mark.parametrize("args", [("-a", ":94000"), ("-c", "9" * 400), ("-c", "9" * 5000)])
def test_an_exporter_setting_past_its_range(args):
    assert exporter_spec(Container("exporter", args=args)) == ExporterSpec()


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("!!timestamp 205-226-12", "not valid YAML"),
        ("2026-13-45", "not valid YAML"),
        ("!!bool maybe", "not valid YAML"),
        ("[" * 5000, "not valid YAML"),
        (r'"C:\0ps"', "line 2 stands for NUL"),
        (r'"\ud800"', "line 2 stands for NUL or half a character"),
    ],
    ids=lambda it: it[:20],
)
@pytest.mark.parametrize("load", [load_web_config, lambda path: load_kubeconfig(path, None, {})])
def test_yaml_that_its_library_cannot_make_a_value_of(tmp_path, load, value, cause):
    (path := tmp_path / "file").write_text(f"a: b\nc: {value}")
    with pytest.raises(InputError, match=cause):
        load(path)


@pytest.mark.parametrize("value", ["9" * 5000, "[" * 5000, r'"/a\u0000"'], ids=lambda it: it[:9])
def test_toml_that_is_past_what_python_takes(tmp_path, value):
    (path := tmp_path / "file").write_text(f"state_dir = {value}")
    with pytest.raises(InputError, match=str(path)):
        read_settings(path)


def test_a_hostengine_whose_name_cannot_be_encoded():
    """It fails before any lookup."""
    answer = asyncio.run(ask_hostengine("a..b", 5555, timeout=10))
    assert (answer.gpus, answer.detail) == (None, "its name a..b does not resolve")


@pytest.mark.parametrize("name", ["ledger", "mark", "agent_report", "admission_review"])
def test_json_that_is_nested_past_the_stack(name):
    assert TARGETS[name].check(b'{"unknown":' + b"[" * 100_000) is None
