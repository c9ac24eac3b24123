"""The roles in the manual, applied as they stand there."""

import re

from tests.support.command import ROOT
from tests.support.waiting import eventually


def manual_role(page):
    blocks = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    return next(block for block in blocks if "kind: ClusterRole" in block)


def account_with(plane, name, role):
    """A kubeconfig for a new service account that has only this role."""
    plane.kubectl("apply", "-f", "-", stdin=re.sub(r"name: gpuvigil\S*", f"name: {name}", role))
    plane.kubectl("create", "serviceaccount", name)
    account = f"--serviceaccount=default:{name}"
    plane.kubectl("create", "clusterrolebinding", name, f"--clusterrole={name}", account)
    if "kind: Role\n" in role:
        plane.kubectl("create", "rolebinding", name, f"--role={name}", account)
    user = f"--as=system:serviceaccount:default:{name}"
    eventually(lambda: re.search("pods|nodes", plane.kubectl("auth", "can-i", "--list", user)))
    return plane.kubeconfig_for({"token": plane.kubectl("create", "token", name).strip()}, name)
