import base64
import socket
import ssl
from pathlib import Path

import pytest
import trustme

from tests.support.command import audit, problems
from tests.support.servers import live, response


@pytest.fixture
def authority():
    authority = trustme.CA()
    authority.cert_pem.write_to_path("ca.pem")
    return authority


def tls_for(authority, name="127.0.0.1"):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(name).configure_cert(context)
    return context


def only_problem(result):
    assert result.code == 3
    return problems(result.report["nodes"][0])["no-access"]


def test_tls_with_a_ca_file(serve, authority):
    server = serve(live(), tls=tls_for(authority))
    assert "TLS failed: unable to get local issuer" in only_problem(audit(server.url))
    assert audit(server.target, "--ca-file", "ca.pem").code == 0
    assert audit(server.url, "--insecure").code == 0


def test_tls_with_another_name(serve, authority):
    server = serve(live(), tls=tls_for(authority, "exporter.test"))
    assert "mismatch" in only_problem(audit(server.url, "--ca-file", "ca.pem"))
    assert audit(server.url, "--ca-file", "ca.pem", "--tls-server-name", "exporter.test").code == 0


def test_a_client_certificate(serve, authority):
    context = tls_for(authority)
    authority.configure_trust(context)
    context.verify_mode = ssl.CERT_REQUIRED
    server = serve(live(), tls=context)
    client = authority.issue_cert("me.test")
    client.cert_chain_pems[0].write_to_path("me.crt")
    client.private_key_pem.write_to_path("me.key")
    verified = (server.url, "--ca-file", "ca.pem")
    assert "TLS" in only_problem(audit(*verified))
    assert audit(*verified, "--client-cert", "me.crt", "--client-key", "me.key").code == 0


BASIC = "Basic " + base64.b64encode("me:s3cret é".encode()).decode()


@pytest.mark.parametrize(
    ("header", "args", "env"),
    [
        (BASIC, ["--username", "me", "--password-file", "password"], {}),
        (BASIC, ["--username", "me"], {"GPUVIGIL_AUDIT_PASSWORD": "s3cret é"}),
        ("Bearer s3cret", ["--bearer-token-file", "token"], {}),
        ("Bearer s3cret", [], {"GPUVIGIL_AUDIT_BEARER_TOKEN": "s3cret"}),
    ],
)
def test_credentials(serve, header, args, env):
    Path("password").write_text("s3cret é\r\n", encoding="utf-8-sig")
    Path("token").write_text("s3cret\n")
    page = live()
    good = serve(lambda asked, _: page() if f": {header}\r\n" in asked else response(status=401))
    echo = serve(lambda asked, _: response(asked.replace("\r\n", " ").encode(), 403))
    result = audit(good.url, echo.url, *args, env=env)
    assert {name: node["state"] for name, node in result.nodes.items()} == {
        good.url: "ok",
        echo.url: "unknown",
    }
    assert header.split()[1] not in result.out + result.err


def test_proxy_variables_count_only_when_asked(serve):
    exporter, proxy = serve(live("direct")), serve(live("proxied"))
    env = {"http_proxy": f"http://{proxy.target}", "ALL_PROXY": f"http://{proxy.target}"}
    assert audit(exporter.url, "--quick", env=env).code == 0
    assert audit(exporter.url, "--quick", "--use-proxy", env=env | {"no_proxy": "*"}).code == 0
    assert (len(exporter.requests), len(proxy.requests)) == (2, 0)
    assert audit(exporter.url, "--quick", "--use-proxy", env=env).code == 0
    assert proxy.requests[0].startswith(f"GET {exporter.url} ")


def test_ipv6(serve):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    server = serve(live(), host="::1")
    assert audit(server.target).code == audit("::1", "--exporter-port", server.port).code == 0
