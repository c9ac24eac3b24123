"""The GPU Operator's DaemonSets as each release shapes them: init containers, probes and claims."""

from tests.support.kubernetes.manifests import NAMESPACE, daemon_set, exporter_container

NRI = "nvidia.cdi.k8s.io/container."
READY_FILE = "/run/nvidia/validations/toolkit-ready"
PRIVILEGED = {"securityContext": {"privileged": True}}
RELEASES = ("v25.10", "v26.3", "v26.7", "v26.7-nri", "v26.7-dra")
VALIDATOR = {"app": "nvidia-operator-validator"}


def daemon_sets(release):
    """By name."""
    made = _dra_stack() if release.endswith("dra") else _policy_stack(release)
    return {it["metadata"]["name"]: it for it in made}


def pod(release, name):
    template = daemon_sets(release)[name]["spec"]["template"]
    return {"apiVersion": "v1", "kind": "Pod", **template}


def claim_templates():
    whole_node = {"allocationMode": "All"}
    return [
        _claim_template("nvidia-dcgm-admin", whole_node),
        _claim_template("nvidia-dcgm-exporter-admin", whole_node),
        _claim_template("nvidia-dra-validator-gpu", {"allocationMode": "ExactCount", "count": 1}),
    ]


def _claim_template(name, amount):
    wish = {"deviceClassName": "gpu.nvidia.com", "adminAccess": True, **amount}
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceClaimTemplate",
        "metadata": {"name": name, "namespace": NAMESPACE},
        "spec": {"spec": {"devices": {"requests": [{"name": "gpus", "exactly": wish}]}}},
    }


def _plain(name):
    return {"name": name, "image": f"{name}:1", **PRIVILEGED}


def _probes(release, check, delay):
    probe = {**check, "initialDelaySeconds": delay}
    return {} if release == "v25.10" else {"livenessProbe": probe, "readinessProbe": probe}


def _hostengine(release):
    ports = {"ports": [{"name": "dcgm", "containerPort": 5555}]}
    return _plain("nvidia-dcgm-ctr") | ports | _probes(release, {"tcpSocket": {"port": 5555}}, 15)


def _exporter(release, name, hostengine):
    probes = _probes(release, {"httpGet": {"port": 9400, "path": "/health"}}, 45)
    return exporter_container(name, f"{hostengine}:5555", **PRIVILEGED, **probes)


def _policy_stack(release):
    wait = ["sh", "-c", f"while [ ! -f {READY_FILE} ]; do sleep 5; done"]
    validation = _plain("toolkit-validation") | {"command": wait}

    def operand(name, suffix, container, *more_init):
        made = daemon_set(name, suffix, container, initContainers=[validation, *more_init])
        template = made["spec"]["template"]
        if release.endswith("nri"):
            devices = "management.nvidia.com/gpu=all"
            template["metadata"]["annotations"] = {NRI + container["name"]: devices}
        else:
            template["spec"]["runtimeClassName"] = "nvidia"
        return made

    exporter, discovery = "nvidia-dcgm-exporter", "gpu-feature-discovery"
    config = _plain("config-manager-init")
    return [
        operand("nvidia-dcgm", "dcgm", _hostengine(release)),
        operand(exporter, "dcgm-exporter", _exporter(release, exporter, "nvidia-dcgm")),
        operand(
            "nvidia-device-plugin-daemonset",
            "device-plugin",
            _plain("nvidia-device-plugin"),
            config,
        ),
        operand(discovery, discovery, _plain(discovery), config),
        operand("nvidia-mig-manager", "mig-manager", _plain("nvidia-mig-manager")),
        operand(VALIDATOR["app"], "operator-validator", _plain(VALIDATOR["app"])),
    ]


def _dra_stack():
    def operand(name, suffix, container, template, labels=None):
        claims = [{"name": "gpus", "resourceClaimTemplateName": template}]
        container = container | {"resources": {"claims": [{"name": "gpus"}]}}
        return daemon_set(name, suffix, container, labels, resourceClaims=claims)

    exporter = _exporter("v26.7", "nvidia-dcgm-exporter-dra", "nvidia-dcgm-dra")
    validator = _plain("nvidia-dra-validator")
    return [
        operand("nvidia-dcgm-dra", "dcgm-dra", _hostengine("v26.7"), "nvidia-dcgm-admin"),
        operand(exporter["name"], "dcgm-exporter-dra", exporter, "nvidia-dcgm-exporter-admin"),
        operand(
            validator["name"], "dra-validator", validator, "nvidia-dra-validator-gpu", VALIDATOR
        ),
    ]
