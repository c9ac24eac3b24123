"""`gpuvigil probe`."""

import asyncio
import ssl

import pytest
import trustme

from gpuvigil.sim.gpu import gpus_of
from gpuvigil.sim.hostengine import SimHostengine
from tests.support import servers
from tests.support.command import gpuvigil
from tests.support.nvml.machine import HANG, Machine

HEAVY = {"aiohttp", "jinja2", "prometheus_client", "pynvml", "rich", "yaml"}


def probe(*args, **options):
    result = gpuvigil("probe", *args, **options)
    assert len(result.out.splitlines()) == (result.code != 2)
    return result


def imported(result):
    return {line.rpartition("|")[2].strip() for line in result.err.splitlines()}


def test_nvml(tmp_path):
    machine = Machine(tmp_path / "host", loaded=False)

    def look(*args, **variables):
        roots = ("--host-root", machine.root, "--driver-root", machine.root)
        return probe(*roots, *args, env=machine.env | variables)

    assert (look().code, machine.calls("load")) == (1, [])
    machine.load_module()
    result = look(PYTHONPROFILEIMPORTTIME="1")
    assert (result.code, result.out) == (0, "NVML lists 8 GPUs\n")
    assert "click" in imported(result)
    assert not imported(result) & {*HEAVY, "asyncio", "gpuvigil.formats.metrics.page"}
    machine.set(count=0)
    assert look().code == 1
    machine.misbehave(HANG)
    result = look("--timeout=500ms")
    assert (result.code, result.out) == (1, "NVML does not answer in time\n")


@pytest.mark.parametrize(
    ("engine", "timeout", "code", "words"),
    [
        (SimHostengine(gpus_of("a")), "999999999d", 0, "lists 8 GPUs"),
        (SimHostengine(), "1m", 1, "has no NVML"),
        (SimHostengine(before_4_5=False), "1m", 1, "lists 0 GPUs"),
        (SimHostengine(gpus_of("a"), hung=True), "500ms", 1, "within 500ms"),
    ],
)
def test_a_hostengine(engine, timeout, code, words):
    async def look():
        async with await engine.listen():
            address = "--hostengine={}:{}".format(*engine.address)
            return await asyncio.to_thread(probe, address, f"--timeout={timeout}")

    result = asyncio.run(look())
    assert result.code == code
    assert words in result.out


def test_an_exporter_with_gpus_passes_without_the_heavy_imports(serve):
    result = probe("--exporter", serve(servers.live()).url, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert (result.code, result.out) == (0, "the exporter's page has 8 GPUs\n")
    assert "gpuvigil.formats.metrics.page" in imported(result)
    assert not imported(result) & {*HEAVY, "asyncio"}


@pytest.mark.parametrize(
    ("handler", "timeout", "words"),
    [
        (servers.always(b""), "1m", "has 0 GPUs"),
        (servers.always(b"", 401), "1m", "HTTP 401"),
        (servers.always(b"<html>"), "1m", "HTML"),
        (lambda *_: servers.live()()[:2000], "1m", "cut off"),
        (servers.endless, "1m", "32 MiB"),
        (servers.trickling, "500ms", "within 500ms"),
    ],
)
def test_an_exporter_that_shows_no_gpu_fails(serve, handler, timeout, words):
    result = probe("--exporter", serve(handler).target, "--timeout", timeout)
    assert result.code == 1
    assert words in result.out


@pytest.mark.parametrize("option", ["--exporter", "--hostengine"])
def test_a_refusal_fails(option):
    result = probe(option, f"127.0.0.1:{servers.closed_port()}")
    assert result.code == 1
    assert "refused" in result.out


def test_tls_and_credentials(serve):
    ca, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    ca.issue_cert("exporter.test").configure_cert(tls)
    ca.cert_pem.write_to_path("ca.pem")
    server = serve(servers.live(), tls=tls)
    assert "CERTIFICATE_VERIFY_FAILED" in probe("--exporter", server.url).out

    trust = ("--ca-file=ca.pem", "--tls-server-name=exporter.test")
    result = probe("--exporter", server.url, *trust, env={"GPUVIGIL_PROBE_BEARER_TOKEN": "word"})
    assert result.code == 0
    assert "Authorization: Bearer word" in server.requests[-1]


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["--exporter=127.0.0.1:1", "--hostengine=127.0.0.1:1"], "not both"),
        (["--exporter="], "neither a URL"),
        (["--hostengine=5555"], "not HOST:PORT"),
        (["--hostengine=a..b:5555"], "a..b"),
    ],
)
def test_bad_usage(args, words):
    result = probe(*args)
    assert result.code == 2
    assert words in result.err
