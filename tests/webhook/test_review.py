"""The webhook's answers and its server. tests/cluster has it called by a real API server."""

import base64
import json
import ssl

import pytest
import trustme

from gpuvigil.config.webhook import WebhookConfig
from gpuvigil.core.model.injection import TOLERATED_TAINTS
from gpuvigil.webhook.pods import ON_REQUEST
from gpuvigil.webhook.review import answer
from gpuvigil.webhook.server import MAX_REQUEST
from tests.support.command import gpuvigil
from tests.support.kubernetes import operands
from tests.support.kubernetes.webhook import IMAGE, Webhook

ADMIN = {"deviceClassName": "gpu.nvidia.com", "adminAccess": True}


def review(thing, operation="CREATE"):
    group = thing.get("apiVersion", "").rpartition("/")[0]
    kind = {"group": group, "kind": thing["kind"]}
    request = {"uid": "1", "kind": kind, "operation": operation, "object": thing}
    whole = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request}
    return json.dumps(whole).encode()


def changes(thing, **options):
    """The patch's steps as paths and values, and the warnings."""
    settings = WebhookConfig(IMAGE, also_gate=frozenset(ON_REQUEST))
    response = json.loads(answer(review(thing, **options), settings))["response"]
    assert (response["uid"], response["allowed"]) == ("1", True)
    patch = json.loads(base64.b64decode(response.get("patch", "")) or "[]")
    return [(it["path"], it["value"]) for it in patch], " ".join(response.get("warnings", ()))


def exporter(**fields):
    pod = operands.pod("v26.3", "nvidia-dcgm-exporter")
    pod["spec"]["containers"][0] |= fields
    return pod


def claim(request, owner="nvidia-dcgm-dra-x7k2p"):
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceClaim",
        "metadata": {"ownerReferences": [{"kind": "Pod", "name": owner}]},
        "spec": {"devices": {"requests": [request]}},
    }


@pytest.fixture(scope="module")
def webhook(tmp_path_factory):
    with Webhook(tmp_path_factory.mktemp("webhook")) as webhook:
        yield webhook


def test_the_gate_takes_after_the_main_container_wherever_that_stands():
    own = {"resources": {"limits": {"memory": "1Gi"}}, "securityContext": {"runAsUser": 1000}}
    pod = exporter(**own)
    pod["spec"]["containers"][0]["env"].append({"name": "NVIDIA_VISIBLE_DEVICES", "value": "0,1"})
    pod["spec"]["containers"].insert(0, {"name": "proxy"})
    (_, gate), (probe_path, _) = changes(pod)[0]
    assert own.items() <= gate.items()
    assert gate["env"][0]["value"] == "0,1"
    assert probe_path == "/spec/containers/1/livenessProbe"


def test_a_probe_that_someone_chose_is_kept():
    patch, warnings = changes(exporter(livenessProbe={"exec": {"command": ["theirs"]}}))
    assert [path for path, _ in patch] == ["/spec/initContainers/-"]
    assert "already has one" in warnings


def test_a_pod_that_the_toolkit_does_not_serve_gets_no_gate():
    pod = exporter()
    del pod["spec"]["runtimeClassName"]
    assert len(changes(pod)[0]) == 2
    del pod["spec"]["initContainers"]
    patch, warnings = changes(pod)
    assert [path for path, _ in patch] == ["/spec/containers/0/livenessProbe"]
    assert "no gate added" in warnings


@pytest.mark.parametrize(
    ("thing", "warning"),
    [
        (operands.pod("v26.7", "nvidia-operator-validator"), ""),
        (operands.pod("v26.7-dra", "nvidia-dra-validator"), ""),
        (exporter(name="renamed"), "has no container nvidia-dcgm-exporter"),
        (exporter(env="wrong"), "cannot be read"),
        ({"kind": "Secret"}, ""),
        (claim({"exactly": ADMIN}, owner="someones-job"), ""),
        (claim({"exactly": {"deviceClassName": "gpu.nvidia.com"}}), ""),
        (claim({"exactly": ADMIN | {"deviceClassName": "nic.example"}}), ""),
        (claim({"exactly": ADMIN | {"tolerations": [{"operator": "Exists"}]}}), ""),
        (claim({"exactly": ADMIN | {"tolerations": [{"key": "other"}] * 13}}), "at most 16"),
    ],
)
def test_what_is_allowed_unchanged(thing, warning):
    patch, warnings = changes(thing)
    assert patch == []
    assert warning in warnings if warning else not warnings


def test_an_update_is_never_changed():
    assert changes(exporter(), operation="UPDATE") == ([], "")


def test_a_v1beta1_claim_gets_the_tolerations_that_it_lacks():
    first, second, *_ = TOLERATED_TAINTS
    present = [{"key": first, "operator": "Exists"}, {"key": second, "value": "79"}]
    patch, _ = changes(claim(ADMIN | {"tolerations": present}))
    assert [(path, it["key"]) for path, it in patch] == [
        ("/spec/devices/requests/0/tolerations/-", key) for key in TOLERATED_TAINTS[1:]
    ]


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        pytest.param(b"", 400, "truncated", id="empty"),
        pytest.param(b"\xff\xfe", 400, "malformed", id="binary"),
        pytest.param(b"[]", 400, "Expected `object`", id="list"),
        pytest.param(b'{"x":' + b"[" * 100_000, 400, "recursion", id="deep"),
        pytest.param(review(exporter()).replace(b'"uid"', b'"id"'), 400, "`uid`", id="no uid"),
        pytest.param(review(exporter()).replace(b"io/v1", b"io/v2"), 400, "v2", id="version"),
        pytest.param(b" " * (MAX_REQUEST + 1), 413, "limit of 4 MiB", id="oversized"),
    ],
)
def test_a_bad_request_gets_a_clear_refusal(webhook, body, status, words):
    got, text = webhook.request(body)
    assert (got, len(text.splitlines())) == (status, 1)
    assert words in text
    assert webhook.request(review(exporter()))[0] == 200


def test_a_new_certificate_is_served_and_half_of_one_is_not(tmp_path):
    with Webhook(tmp_path) as webhook:
        body, new = review(exporter()), trustme.CA()
        assert webhook.request(body)[0] == 200
        new.issue_cert("127.0.0.1").cert_chain_pems[0].write_to_path(webhook.cert_file)
        assert webhook.request(body)[0] == 200
        assert "the changed file is not used" in webhook.log

        webhook.certify(new)
        assert webhook.request(body, ca=new)[0] == 200
        with pytest.raises(ssl.SSLCertVerificationError):
            webhook.request(body)


def test_bad_settings_are_named(webhook):
    def refusal(*args):
        files = ("--tls-cert-file", webhook.cert_file, "--tls-key-file", webhook.key_file)
        result = gpuvigil("webhook", "--listen=127.0.0.1:0", "--image=x", *files, *args)
        assert result.code == 2
        return result.err

    assert "not a valid name" in refusal("--image=${GPUVIGIL_IMAGE}")
    assert "PEM pair" in refusal("--tls-key-file", webhook.cert_file)
    assert "already in use" in refusal(f"--listen=127.0.0.1:{webhook.port}")
