"""The Helm chart: rendered, installed, and its containers run as local processes."""

import json
import subprocess

import yaml

from tests.support.command import ROOT
from tests.support.kubernetes.control_plane import TOOLS

CHART = ROOT / "deploy/helm/gpuvigil"
IMAGE = "gpuvigil:test"
HOME = "gpuvigil"


class HelmError(Exception):
    pass


def helm_command(*args, kubeconfig="/dev/null"):
    return [TOOLS / "helm", *args, f"--namespace={HOME}", f"--kubeconfig={kubeconfig}"]


def helm(*args, values=None, **cluster):
    """`values` go to a command that takes the chart."""
    given = () if values is None else ("gpuvigil", CHART, "--values=-")
    stdin = json.dumps({"image": IMAGE, **(values or {})})
    command = helm_command(*args, *given, **cluster)
    done = subprocess.run(command, input=stdin, capture_output=True, text=True)
    if done.returncode:
        raise HelmError(done.stderr)
    return done.stdout + done.stderr


def switched_on(*parts, **settings):
    """The values with these parts enabled."""
    return settings | {part: {"enabled": True, **settings.get(part, {})} for part in parts}


def rendered(values, *args):
    """The objects, by kind and name."""
    objects = filter(None, yaml.safe_load_all(helm("template", *args, values=values)))
    return {(it["kind"], it["metadata"]["name"]): it for it in objects}


def container_of(workload):
    (container,) = workload["spec"]["template"]["spec"]["containers"]
    return container


def arguments_of(workload):
    """Return the arguments after `gpuvigil COMMAND`."""
    return container_of(workload)["args"]
