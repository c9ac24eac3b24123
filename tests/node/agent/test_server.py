import json
import socket
import ssl
from contextlib import ExitStack, suppress
from pathlib import Path

import bcrypt
import pytest
import trustme

from gpuvigil.clients.access import basic_auth
from gpuvigil.node.server import LONGEST_REQUEST, MOST_CONNECTIONS
from tests.support.command import audit, gpuvigil
from tests.support.waiting import eventually

GET = b"GET /metrics HTTP/1.1\r\nHost: x\r\n\r\n"


def connect(running):
    return socket.create_connection((running.host, running.port), timeout=60)


def exchange(running, request):
    with connect(running) as connection, connection.makefile("rb") as answer:
        with suppress(OSError):
            connection.sendall(request)
        return answer.readline().decode()


def web_config(ca, **more):
    certificate = ca.issue_cert("127.0.0.1")
    certificate.private_key_pem.write_to_path("tls.key")
    certificate.cert_chain_pems[0].write_to_path("tls.crt")
    ca.cert_pem.write_to_path("ca.crt")
    tls = {"cert_file": "tls.crt", "key_file": "tls.key", **more.pop("tls", {})}
    Path("web.yml").write_text(json.dumps({"tls_server_config": tls, **more}))
    return ssl.create_default_context(cafile="ca.crt")


@pytest.mark.parametrize("tls", [False, True])
def test_floods_and_slow_clients_neither_stop_a_scrape_nor_grow_memory(machine, agent, tls):
    context = web_config(trustme.CA()) if tls else None
    running = agent(machine, *["--web-config-file=web.yml"] * tls)
    eventually(lambda: b"DCGM_FI" in running.request("/metrics", tls=context).body)

    def flood():
        with ExitStack() as clients:
            for number in range(3 * MOST_CONNECTIONS):
                client = clients.enter_context(connect(running))
                client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
                # Silent, half a request, a request too large, and answers that are never read.
                with suppress(OSError):
                    client.send((b"", GET[:20], GET[:-2] + b"x" * 99_999, GET)[number % 4])
            assert b"DCGM_FI" in running.request("/metrics", tls=context).body
            files = len([*Path(f"/proc/{running.process.pid}/fd").iterdir()])
            assert files < MOST_CONNECTIONS + 20
        return int(Path(f"/proc/{running.process.pid}/statm").read_text().split()[1]) * 4096

    settled = max(flood(), flood())
    assert max(flood() for _ in range(6)) - settled < 4 << 20


def test_what_is_no_scrape(machine, agent):
    running = agent(machine, "--web-read-timeout=300ms")
    assert " 431 " in exchange(running, GET[:-2].ljust(LONGEST_REQUEST, b"x"))
    assert " 400 " in exchange(running, b"\x16\x03\x01\x02\x00")
    assert " 405 " in exchange(running, b"POST /metrics HTTP/1.1\r\nContent-Length: 0\r\n\r\n")
    assert " 404 " in exchange(running, b"GET /\xff HTTP/1.0\r\n\r\n".replace(b"\xff", b"%ff"))
    assert " 200 " in exchange(running, GET * 3)
    assert exchange(running, GET[:-2]) == ""
    for query in ("after=soon", "wait=nan", "wait=-1", "nonce=%22"):
        assert running.request(f"/v1/report?{query}").status == 400
    head = running.request("/metrics", method="HEAD")
    assert (head.body, int(head.headers["Content-Length"]) > 0) == (b"", True)
    taken = gpuvigil("agent", "-a", running.target)
    assert (taken.code, "Address already in use" in taken.err) == (2, True)


def test_tls_and_basic_auth_and_a_renewed_certificate(machine, agent):
    users = {"prometheus": bcrypt.hashpw(b"open sesame", bcrypt.gensalt(4)).decode()}
    context = web_config(trustme.CA(), basic_auth_users=users)
    running = agent(machine, "--web-config-file=web.yml")

    def status(name, password):
        return running.request("/health", basic_auth(name, password), tls=context).status

    assert running.request("/health", tls=context).status == 401
    assert running.request("/health", {"Authorization": "Basic \xe9"}, tls=context).status == 401
    assert [status("prometheus", "open sesame") for _ in range(2)] == [200, 200]
    assert (status("prometheus", "x" * 99), status("other", "open sesame")) == (401, 401)

    context = web_config(trustme.CA(), basic_auth_users=users)
    assert status("prometheus", "open sesame") == 200
    Path("password").write_text("open sesame\n")
    login = ("--username=prometheus", "--password-file=password")
    assert audit(running.target, "--ca-file=ca.crt", *login).code == 0
    Path("web.yml").write_text("{broken")
    assert (status("prometheus", "open sesame"), status("other", "")) == (200, 401)
    assert users["prometheus"] not in running.log


def test_client_certificates(machine, agent):
    ca, stranger = trustme.CA(), trustme.CA()
    web_config(ca)
    running = agent(machine, "--web-config-file=web.yml")

    def admitted(policy, **tls):
        """With no certificate, with a stranger's, and with two of our CA."""
        web_config(ca, tls={"client_auth_type": policy, **tls})
        answers = []
        for issuer, name in ((None, ""), (stranger, "prom"), (ca, "prom"), (ca, "other")):
            context = ssl.create_default_context(cafile="ca.crt")
            if issuer:
                issuer.issue_cert(name).configure_cert(context)
            try:
                answers.append(running.request("/metrics", tls=context).status == 200)
            except (ssl.SSLError, ConnectionError):
                answers.append(False)
        return answers

    ours, sans = {"client_ca_file": "ca.crt"}, {"client_allowed_sans": ["prom"]}
    assert admitted("RequireAndVerifyClientCert", **ours) == [False, False, True, True]
    assert admitted("RequestClientCert", **ours) == [True] * 4
    assert admitted("RequireAnyClientCert") == [False, True, True, True]
    assert admitted("VerifyClientCertIfGiven", **ours) == [True, False, True, True]
    assert admitted("RequireClientCert", max_version="TLS12", **sans) == [False, True, True, False]
    inline = {"client_ca": ca.cert_pem.bytes().decode(), **sans}
    assert admitted("RequireAndVerifyClientCert", **inline) == [False, False, True, False]


def test_other_web_configs_that_the_toolkit_accepts(machine, agent):
    context = web_config(trustme.CA())
    Path("web.yml").write_text("{tls_server_config: {}, rate_limit: {interval: 1s, burst: 9}}")
    running = agent(machine, "--web-config-file=web.yml")
    assert running.request("/health").status == 200
    inline = {"cert": Path("tls.crt").read_text(), "key": Path("tls.key").read_text()}
    Path("web.yml").write_text(json.dumps({"tls_server_config": inline}))
    assert running.request("/health", tls=context).status == 200


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("basic_auth_users: {bob: hunter2}", "not a bcrypt hash"),
        ("basic_auth_user: {bob: hunter2}", "unknown field `basic_auth_user`"),
        (
            "tls_server_config: {cert_file: a, key_file: b, client_allowed_sans: [x]}",
            "client_allowed_sans needs",
        ),
        (
            "tls_server_config: {cert_file: a, key_file: b, client_ca_file: c}",
            "client_ca_file needs",
        ),
        ("tls_server_config: {client_auth_type: RequestClientCert}", "needs both"),
        ("tls_server_config: {cert: a, key: hunter2}", "cannot be used"),
        ("tls_server_config: {cert_file: a, key_file: b}", "No such file"),
        ("a: [hunter2", "not valid YAML"),
    ],
)
def test_a_web_config_that_cannot_be_followed_is_refused(text, cause):
    Path("web.yml").write_text(text)
    result = gpuvigil("agent", "-a", "127.0.0.1:0", "--web-config-file=web.yml")
    assert (result.code, cause in result.err, "hunter2" in result.err) == (2, True, False)
