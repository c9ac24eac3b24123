"""What the chart renders for each switch, and what it refuses."""

import json
import re
import shlex
from itertools import pairwise

import pytest
import yaml

from gpuvigil import __version__
from gpuvigil.cli.main import main
from gpuvigil.formats.policy_file import read_policy
from gpuvigil.platforms.kubernetes.discovery.nodes import GPU_LABELS
from tests.support.command import ROOT
from tests.support.kubernetes.chart import (
    CHART,
    IMAGE,
    HelmError,
    arguments_of,
    helm,
    rendered,
    switched_on,
)

CERT_MANAGER = {"certManager": {"enabled": True}}


def rights(values):
    """The watch's, as verbs on resources. Nothing else that stays installed has any."""
    objects = rendered(values, "--no-hooks").values()
    accounts = {subject["name"] for it in objects for subject in it.get("subjects", ())}
    assert accounts == {"gpuvigil-watch"}
    return {
        f"{verb} {resource}"
        for it in objects
        for rule in it.get("rules", ())
        for verb in rule["verbs"]
        for resource in rule.get("resources") or rule["nonResourceURLs"]
    }


def test_each_switch_brings_only_its_own_permissions():
    default, lease = rights({}), {"create leases", "get leases", "update leases"}
    writes = {it for it in default if not it.startswith(("get", "list", "watch"))}
    assert writes == {"create configmaps", "patch configmaps", "create events"}
    assert rights(switched_on("agent", "webhook", webhook=CERT_MANAGER)) == default
    assert rights(switched_on("repair")) - default == {"delete pods", *lease}
    assert rights(switched_on("quarantine", "agent")) - default == {
        *(f"{verb} devicetaintrules" for verb in ("list", "watch", "create", "delete")),
        *("patch nodes", "patch nodes/status", "get /metrics", *lease),
    }
    quarantine = rights(switched_on("quarantine", "agent"))
    assert rights(switched_on("remediate", "quarantine", "agent")) - quarantine == {
        *("create jobs", "get jobs", "delete jobs", "get podtemplates", "create pods/eviction")
    }


def test_by_default_it_runs_a_watch_that_does_not_act():
    objects = rendered({}, "--no-hooks")
    assert [it for it in objects if it[0] in ("Deployment", "DaemonSet")] == [
        ("Deployment", "gpuvigil-watch")
    ]
    assert not {"--repair", "--quarantine"} & {
        *arguments_of(objects["Deployment", "gpuvigil-watch"])
    }


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"image": ""}, "image is required"),
        ({"repiar": {"enabled": True}}, "'repiar' not allowed"),
        ({"repair": {"enabled": "false"}}, "/repair/enabled"),
        ({"exporterLabels": {"a": '" || true'}}, "/exporterLabels/a"),
        (switched_on("quarantine"), "needs agent.enabled"),
        ({"agent": {"asExporter": True}}, "needs agent.enabled"),
        (switched_on("repair", admissionPolicies=False), "could delete any pod"),
        (switched_on("quarantine", "agent", admissionPolicies=False), "withoutAdmissionPolicies"),
        ({"watch": {"extraArgs": ["--fleet=a"]}}, "no permissions for --fleet"),
        ({"watch": {"extraArgs": ["--intreval=5s"]}}, 'has no flag "--intreval"'),
        ({"watch": {"extraArgs": ["--interval 5s"]}}, 'has no flag "--interval 5s"'),
        ({"agent": {"extraArgs": ["-c", "5", "-colectors=a"]}}, 'has no flag "-colectors"'),
    ],
)
def test_bad_values_are_refused_by_name(values, words):
    with pytest.raises(HelmError, match=words):
        rendered(values)


@pytest.mark.parametrize(
    "policy", ["version: 1\nxids: {fatal: [13]}", {"version": 1, "xids": {"fatal": [13]}}]
)
def test_a_policy_is_text_or_keys_and_restarts_no_pod(policy):
    before, after = (
        rendered(switched_on("agent") | it, "--no-hooks") for it in ({}, {"policy": policy})
    )
    key = "ConfigMap", "gpuvigil-policy"
    assert [it for it in after if after[it] != before[it]] == [key]
    assert read_policy(after[key]["data"]["policy.yaml"]).xids.fatal == (13,)
    assert read_policy(before[key]["data"]["policy.yaml"]).xids.fatal == ()


def test_the_chart_knows_each_flag():
    known = yaml.safe_load((CHART / "files/flags.yaml").read_text())
    for name, flags in known.items():
        options = main.get_command(None, name).params
        assert {*flags.split()} == {it for each in options for it in each.opts if it[0] == "-"}
    extra = {"watch": ["-n", "a", "--hold", "1m"], "agent": ["-debug", "-c=5"]}
    assert rendered({part: {"extraArgs": words} for part, words in extra.items()})


def test_each_render_is_the_same_and_has_a_job_only_where_hooks_are_run():
    values = switched_on("webhook", "agent", "quarantine", "repair")
    assert rendered(values) == rendered(values) == rendered(values, "--no-hooks")
    for objects in (
        rendered({}, "--api-versions=argoproj.io/v1alpha1"),
        rendered({"uninstall": {"job": "always"}}),
    ):
        assert objects["Job", "gpuvigil-uninstall"]["spec"]["backoffLimit"] > 0


def test_the_agent_runs_wherever_a_label_tells_of_gpus():
    nodes = yaml.safe_load((CHART / "values.yaml").read_text())["agent"]["nodes"]
    assert {it["key"] for it in nodes} == GPU_LABELS.keys()


def test_labels_annotations_and_affinity_reach_each_pod():
    def needing(key):
        config = [{"matchExpressions": [{"key": key, "operator": "Exists"}]}]
        required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": config}}
        return {"nodeAffinity": required}

    gpus = {"key": "gpus", "operator": "Exists"}
    agent = {"podLabels": {"for": "agent"}, "affinity": needing("rack"), "nodes": [gpus]}
    values = switched_on("agent", "webhook", agent=agent, uninstall={"job": "always"})
    values |= {"commonLabels": {"team": "a"}, "affinity": needing("system")}
    values |= {"podLabels": {"for": "all", "app.kubernetes.io/name": "other"}}
    objects = rendered(values | {"podAnnotations": {"note": 'a: "b"'}})
    assert {it["metadata"]["labels"]["team"] for it in objects.values()} == {"a"}
    pods = {
        name: it["spec"]["template"]
        for name, it in objects.items()
        if "template" in it.get("spec", ())
    }
    assert len(pods) == 5
    for (kind, _), pod in pods.items():
        labels, affinity = pod["metadata"]["labels"], pod["spec"]["affinity"]
        assert (labels["team"], labels["app.kubernetes.io/name"]) == ("a", "gpuvigil")
        assert pod["metadata"]["annotations"]["note"] == 'a: "b"'
        if kind == "DaemonSet":
            ((term,),) = (it["nodeSelectorTerms"] for it in affinity["nodeAffinity"].values())
            first, *_, last = term["matchExpressions"]
            assert (labels["for"], first, last["key"]) == ("agent", gpus, "rack")
        else:
            assert (labels["for"], affinity) == ("all", needing("system"))


def test_the_gate_pulls_its_image_as_our_pods_do():
    values = switched_on("webhook", imagePullSecrets=["a", "b"], imagePullPolicy="Never")
    arguments = arguments_of(rendered(values)["Deployment", "gpuvigil-webhook"])
    assert arguments[-3:] == [
        "--image-pull-policy=Never",
        *(f"--image-pull-secret={it}" for it in "ab"),
    ]


def test_the_users_text_stays_text():
    text = 'a: "b"\n  - {{ .Values.image }} # c'
    agent = {"counters": text, "extraArgs": [text]}
    objects = rendered(switched_on("agent", agent=agent, watch={"prometheus": text}))
    assert arguments_of(objects["Deployment", "gpuvigil-watch"])[-1] == f"--prometheus={text}"
    assert arguments_of(objects["DaemonSet", "gpuvigil-agent"])[-1] == text
    assert objects["ConfigMap", "gpuvigil-agent"]["data"] == {"counters.csv": text}


def test_prometheus_gets_the_agents_page_only_in_the_exporters_place():
    monitor = {"labels": {"release": "ours"}}
    beside = rendered(switched_on("agent", "serviceMonitor"))
    assert not {("Service", "gpuvigil-agent"), ("ServiceMonitor", "gpuvigil-agent")} & {*beside}

    parts = ("agent", "serviceMonitor", "prometheusRule", "dashboard")
    objects = rendered(switched_on(*parts, agent={"asExporter": True}, serviceMonitor=monitor))
    for kind, name in (("Deployment", "gpuvigil-watch"), ("DaemonSet", "gpuvigil-agent")):
        pod, service = objects[kind, name]["spec"]["template"], objects["Service", name]
        scraper = objects["ServiceMonitor", name]
        assert service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
        assert (
            scraper["spec"]["selector"]["matchLabels"].items()
            <= service["metadata"]["labels"].items()
        )
        assert scraper["spec"]["endpoints"][0]["port"] == service["spec"]["ports"][0]["name"]
        assert scraper["metadata"]["labels"]["release"] == "ours"
    assert "--kubernetes-enable-dra=true" in arguments_of(objects["DaemonSet", "gpuvigil-agent"])

    rules = yaml.safe_load((ROOT / "deploy/alerts.yaml").read_text())
    assert objects["PrometheusRule", "gpuvigil-alerts"]["spec"] == rules
    dashboard = objects["ConfigMap", "gpuvigil-dashboard"]["data"]["gpuvigil.json"]
    assert json.loads(dashboard) == json.loads((ROOT / "deploy/dashboard.json").read_text())


def test_cert_manager_issues_what_the_webhook_mounts_and_the_api_server_trusts():
    objects = rendered(switched_on("webhook", webhook=CERT_MANAGER))
    certificate = objects["Certificate", "gpuvigil-webhook"]["spec"]
    (volume,) = objects["Deployment", "gpuvigil-webhook"]["spec"]["template"]["spec"]["volumes"]
    hooks = objects["MutatingWebhookConfiguration", "gpuvigil"]
    (client,) = {json.dumps(it["clientConfig"]) for it in hooks["webhooks"]}
    assert certificate["secretName"] == volume["secret"]["secretName"]
    assert certificate["dnsNames"] == [
        "{name}.{namespace}.svc".format(**json.loads(client)["service"])
    ]
    assert ("Issuer", certificate["issuerRef"]["name"]) in objects
    assert hooks["metadata"]["annotations"] == {
        "admissions.enforcer/disabled": "true",
        "cert-manager.io/inject-ca-from": "gpuvigil/gpuvigil-webhook",
    }
    assert "caBundle" not in client
    assert "Secret" not in {kind for kind, _ in objects}


def test_the_chart_lints_and_has_the_packages_version():
    assert "0 chart(s) failed" in helm("lint", "--strict", CHART, "--set=image=a:1")
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert (chart["version"], chart["appVersion"]) == (__version__, __version__)


def test_the_values_in_the_manuals_commands_are_taken():
    pages = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md")).replace("\\\n", "")
    commands = re.findall(r"^helm (?:install|upgrade) (.*)", pages, re.MULTILINE)
    words = [shlex.split(it.replace("$IMAGE", IMAGE)) for it in commands]
    assert {ROOT / it[1] for it in words} == {CHART}
    settings = [f"--set={value}" for it in words for flag, value in pairwise(it) if flag == "--set"]
    kinds = {kind for kind, _ in rendered({"image": ""}, *settings)}
    assert {"DaemonSet", "MutatingWebhookConfiguration", "PrometheusRule"} <= kinds
