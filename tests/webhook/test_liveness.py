"""The injected probes, really run, with no more programs than their images have."""

import os
import shlex
import socket
import struct
import subprocess
from contextlib import ExitStack

import pytest
from msgspec.structs import replace

from gpuvigil.formats.kubernetes.pods import Container, Endpoint, Probe, Variable
from gpuvigil.webhook.liveness import exporter_probe, hostengine_probe
from tests.support import servers
from tests.support.kubernetes.images import as_the_kubelet_expands, image_with

NO_GPU = {"0-gpus.txt", "cannot-connect.txt", "empty-200.prom", "help-only.prom"}
CANNOT_CONNECT = "Error: unable to establish a connection to the specified host: 127.0.0.1\n"
SWITCH_ROWS = b"""DCGM_FI_DEV_NVSWITCH_TEMPERATURE_CURRENT{nvswitch="0"} 41
DCGM_FI_DEV_NVLINK_BANDWIDTH_L0{nvlink="0",gpu_uuid="GPU-0a1b"} 0
process_resident_memory_bytes 1.2e+08
"""


def container(*args, **variables):
    env = tuple(Variable(f"DCGM_EXPORTER_{name}", value) for name, value in variables.items())
    return Container("main", args=args, env=env)


def run(probe, variables, deadline=None):
    """Whether it passes. Like the kubelet, it waits for all that holds the probe's output."""
    command = as_the_kubelet_expands(probe["exec"]["command"], variables)
    command[-1] = deadline or command[-1]
    with subprocess.Popen(
        command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, process_group=0
    ) as process:
        said = process.communicate(timeout=probe["timeoutSeconds"])[0].decode()
    assert len(said.splitlines()) == 1, said
    with pytest.raises(ProcessLookupError):
        os.killpg(process.pid, 0)
    assert process.returncode in (0, 1)
    return process.returncode == 0


@pytest.fixture
def exporter_passes(tmp_path):
    image = image_with(tmp_path / "exporter")
    return lambda port, *deadline: run(
        exporter_probe(container(LISTEN=f":{port}")), image, *deadline
    )


@pytest.fixture
def hostengine_passes(tmp_path):
    image = image_with(tmp_path / "dcgm", dcgmi="")

    def passes(output, port=None, then="", deadline=None):
        script = f"#!/usr/bin/env bash\nprintf %s {shlex.quote(output)}\n{then}"
        (tmp_path / "dcgm/dcgmi").write_text(script)
        probe = hostengine_probe(container("-n", "-p", str(port or servers.closed_port())))
        return run(probe, image, deadline)

    return passes


@pytest.fixture
def full_queue():
    """A port on which the kernel drops each new connection unanswered."""
    with ExitStack() as sockets:
        address = sockets.enter_context(socket.create_server(("127.0.0.1", 0), backlog=0))
        address = address.getsockname()
        with pytest.raises(TimeoutError):  # noqa: PT012
            for _ in range(10):
                sockets.enter_context(socket.create_connection(address, 0.2))
        yield address[1]


def test_every_real_output_of_dcgmi(samples, hostengine_passes):
    results = {it.name: hostengine_passes(it.read_text()) for it in (samples / "dcgmi").iterdir()}
    assert results == {name: name not in NO_GPU for name in results}
    assert set(results.values()) == {True, False}


def test_every_real_page(samples, serve, exporter_passes):
    results = {
        it.name: exporter_passes(serve(servers.always(it.read_bytes())).port)
        for it in (samples / "metrics").iterdir()
    }
    assert results == {name: name not in NO_GPU for name in results}
    assert set(results.values()) == {True, False}


@pytest.mark.parametrize(
    ("output", "passes"),
    [
        ("1 GPU found.\n0 NvSwitches found.\n", True),
        ("10 GPUs found (Active).\n0 CPUs found.\n", True),
        ("0 GPUs found (Active).\n4 NvSwitches found.\n", False),
        ("A warning.\n0 GPUs found.\n", False),
        ("Error: Cannot get GPU list from remote node. Return: Timeout\n", True),
        ("", True),
        (CANNOT_CONNECT, False),
    ],
)
def test_only_a_clear_zero_or_a_refusal_fails_the_hostengine(hostengine_passes, output, passes):
    assert hostengine_passes(output, then="exit 1") == passes


def test_a_slow_hostengine_passes_if_it_takes_a_connection(hostengine_passes, serve, full_queue):
    port = serve(servers.silent).port
    hang = f"read -r </dev/tcp/127.0.0.1/{port}"
    assert hostengine_passes("", port, hang, deadline="0.5")
    assert hostengine_passes(CANNOT_CONNECT, port)
    assert not hostengine_passes(CANNOT_CONNECT, full_queue, deadline="1")


def test_an_image_without_dcgmi_passes(tmp_path):
    probe = hostengine_probe(container("-p", str(servers.closed_port())))
    assert run(probe, image_with(tmp_path / "bare"))


def reset_after_the_head(_request, connection):
    connection.sendall(b"HTTP/1.0 200 OK\r\n\r\n")
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


@pytest.mark.parametrize(
    ("handler", "passes"),
    [
        (servers.live(), True),
        (servers.always(b""), False),
        (lambda *_: b"HTTP/1.0 200 OK\r\n\r\n# HELP DCGM_FI_DEV_GPU_TEMP x", False),
        (servers.always(SWITCH_ROWS), False),
        (servers.always(b"Unauthorized\n", 401), True),
        (servers.always(b"", 503), True),
        (servers.always(b"Client sent an HTTP request to an HTTPS server.\n", 400), True),
        (servers.always(b"<html>Welcome</html>"), True),
        (lambda *_: servers.live()()[:100], True),
        (lambda *_: b"HTTP/1.1 200 OK\r\nContent-", True),
        (reset_after_the_head, True),
        (lambda *_: None, True),
    ],
)
def test_only_a_whole_page_without_a_gpu_fails(serve, exporter_passes, handler, passes):
    assert exporter_passes(serve(handler).port) == passes


def test_a_refusal_fails_the_exporter(exporter_passes):
    assert not exporter_passes(servers.closed_port())


def slow_but_for_health(slow):
    return lambda request, link: (
        servers.response(b"OK") if "/health" in request else slow(request, link)
    )


@pytest.mark.parametrize("slow", [servers.silent, servers.trickling, servers.endless])
def test_a_slow_page_passes(serve, exporter_passes, slow):
    assert exporter_passes(serve(slow_but_for_health(slow)).port, "2")


def test_an_exporter_that_answers_nothing_fails(serve, exporter_passes, full_queue):
    assert not exporter_passes(serve(servers.silent).port, "0.5")
    assert not exporter_passes(full_queue, "0.5")


@pytest.mark.parametrize(
    ("path", "handler"),
    [("/metrics", slow_but_for_health(servers.silent)), ("/health", servers.always(b"KO", 503))],
)
def test_it_fails_where_the_probe_that_it_replaces_would(serve, tmp_path, path, handler):
    spec = replace(
        container(LISTEN=f":{serve(handler).port}"),
        liveness_probe=Probe(http_get=Endpoint(path=path)),
    )
    assert not run(exporter_probe(spec), image_with(tmp_path / "image"), "1")


@pytest.mark.parametrize(
    ("modes", "listed", "passes"),
    [
        ("Enabled\nEnabled", "GPU 0: A100\nGPU 1: A100", True),
        ("Enabled\nDisabled", "GPU 0: A100\nGPU 1: A100", False),
        ("Enabled", "GPU 0: A100\n  MIG 1g.5gb Device 0:", False),
    ],
)
def test_an_empty_page_is_right_with_mig_and_no_instance(serve, tmp_path, modes, listed, passes):
    smi = f'#!/usr/bin/env bash\nif [[ $1 == -L ]]; then echo "{listed}"; else echo "{modes}"; fi'
    probe = exporter_probe(container(LISTEN=f":{serve(servers.always(b'')).port}"))
    assert run(probe, image_with(tmp_path / "image", **{"nvidia-smi": smi})) == passes


@pytest.mark.parametrize(
    ("words", "delay"),
    [
        (["bash", "-c", "dcgm-exporter -f a.csv"], 720),
        (["/bin/sh", "-e", "-c", "ls -a b; exec dcgm-exporter -c 60000"], 180),
        (["bash", "-c", 'exec dcgm-exporter "$@"', "bash", "-c", "5000"], 125),
    ],
)
def test_a_shells_flags_are_not_the_exporters(words, delay):
    probe = exporter_probe(container(*words, LISTEN=":9400", INTERVAL="600000"))
    assert (probe["initialDelaySeconds"], probe["exec"]["command"][5]) == (delay, "9400")


@pytest.mark.parametrize(
    ("make", "spec", "address"),
    [
        (exporter_probe, container(LISTEN=":9400"), "127.0.0.1:9400"),
        (exporter_probe, container(LISTEN="[::]:9500"), "127.0.0.1:9500"),
        (exporter_probe, container("-a", "127.0.0.2:1", LISTEN=":9400"), "127.0.0.2:1"),
        (exporter_probe, container("-c", "dcgm-exporter --address=:2 -f x"), "127.0.0.1:2"),
        (exporter_probe, container(LISTEN="$(POD_IP):9400"), None),
        (exporter_probe, container(LISTEN=":9400; reboot"), None),
        (exporter_probe, container(LISTEN=""), None),
        (hostengine_probe, container(), "127.0.0.1:5555"),
        (hostengine_probe, container("-n", "-b", "ALL", "--port", "3", "--pid=x"), "127.0.0.1:3"),
        (hostengine_probe, container("-n", "-d"), None),
        (hostengine_probe, container("-b", "$(POD_IP)"), None),
    ],
)
def test_it_looks_where_the_container_listens_or_not_at_all(make, spec, address):
    probe = make(spec)
    assert (probe and ":".join(probe["exec"]["command"][4:6])) == address


def test_an_exporter_gets_its_first_interval_and_outlasts_its_hostengine():
    def patience(probe):
        return probe["initialDelaySeconds"] + probe["periodSeconds"] * probe["failureThreshold"]

    usual = exporter_probe(container(LISTEN=":9400"))
    slow = exporter_probe(container(LISTEN=":9400", INTERVAL="600000"))
    assert patience(hostengine_probe(container())) < patience(usual) == patience(slow) - 600
