"""A watch's inventory, which is not worked out anew at each sweep."""

from datetime import timedelta

from gpuvigil.platforms.kubernetes.discovery.inventory import (
    InventoryCache,
    InventoryOptions,
    take_inventory,
)
from tests.support.kubernetes import manifests
from tests.support.kubernetes.facts import ago, facts_of, pod
from tests.support.virtual import NOON


def test_it_follows_time_and_other_nodes_and_else_stays():
    def typed(name, gpus):
        labels = manifests.operator_labels(gpus) | {"node.kubernetes.io/instance-type": "big"}
        return manifests.node(name, labels)

    def node_at(minutes, *others):
        asked = facts_of(*own, *others), InventoryOptions(), NOON + timedelta(minutes=minutes)
        taken = cache.take(*asked)
        assert taken == take_inventory(*asked)
        return taken[0].nodes[0]

    cache, own = InventoryCache(), (typed("a", 7), pod(status=manifests.running(ago(seconds=5))))
    assert (bool(node_at(0).starting), node_at(3).starting) == (True, None)
    assert node_at(4) is node_at(5)
    assert node_at(6, typed("b", 8)).higher_count.count == 8
