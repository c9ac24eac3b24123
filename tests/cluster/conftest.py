import os

import pytest

from tests.support.kubernetes.control_plane import control_plane
from tests.support.kubernetes.kubelet import Kubelet
from tests.support.kubernetes.manifests import NAMESPACE
from tests.support.waiting import eventually


@pytest.fixture(scope="session")
def plane(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("cluster")) as plane:
        plane.call("POST", "/api/v1/namespaces", {"metadata": {"name": NAMESPACE}})
        eventually(lambda: plane.items(f"/api/v1/namespaces/{NAMESPACE}/serviceaccounts"))
        yield plane


@pytest.fixture
def kubelet(plane):
    with Kubelet(plane, os.environ.get("TEST_POD_NETWORK")) as kubelet:
        yield kubelet
    plane.clear()
