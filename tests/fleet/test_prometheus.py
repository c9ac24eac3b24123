"""Against a real Prometheus."""

import re
import time
import urllib.request
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote

import pytest

from gpuvigil.sim.gpu import gpus_of
from gpuvigil.sim.page import render_page
from tests.support.command import audit, problems
from tests.support.prometheus import job, prometheus, victoria_metrics
from tests.support.servers import always, closed_port, live, raw_server, response

pytestmark = pytest.mark.xdist_group("prometheus")


def three_minutes_behind(name):
    gpus, collections = gpus_of(name), count()

    def answer(*_):
        stamp = b" %d" % ((time.time() - 180) * 1000)
        page = render_page(gpus, next(collections))
        return response(re.sub(rb"(?m)^DCGM.*", lambda row: row[0] + stamp, page))

    return answer


def old_names(name):
    page = render_page(gpus_of(name), 0).replace(b"UUID", b"uuid")
    return always(re.sub(rb"DCGM_FI_[DP][ER][VO]\w+", lambda it: it[0].lower(), page))


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    names = ["healthy", "renamed", "unknown", "down", "dropped", "one-dropped", "unkept", "few"]
    handlers = {name: live(name) for name in names}
    handlers |= {"stale": three_minutes_behind("stale"), "old": old_names("old")}

    def drop(label, regex, action="drop"):
        return [{"source_labels": [label], "regex": regex, "action": action}]

    with ExitStack() as stack:
        at = {name: stack.enter_context(raw_server(it)).target for name, it in handlers.items()}
        jobs = [
            job("dcgm", at["healthy"], at["stale"], at["old"]),
            job(
                "renamed",
                at["renamed"],
                relabel_configs=[{"target_label": "instance", "replacement": 'a"b\\'}],
            ),
            job("down", at["down"], scheme="https"),
            job("dropped", at["dropped"], metric_relabel_configs=drop("__name__", "DCGM.*")),
            job("one", at["one-dropped"], metric_relabel_configs=drop("gpu", "3")),
            job("unkept", at["unkept"], relabel_configs=drop("__address__", ".*")),
            job("few", at["few"], metric_relabel_configs=drop("__name__", ".*GPU_TEMP", "keep")),
        ]
        folder = tmp_path_factory.mktemp("prometheus")
        url, _ = stack.enter_context(prometheus(folder, jobs, prefix="/some/prefix"))
        yield SimpleNamespace(url=url, at=at)


def findings_by_name(fleet, url, *args):
    nodes = audit(*fleet.at.values(), "--quick", "--prometheus", url, *args).nodes
    return {name: nodes[target] for name, target in fleet.at.items()}


def causes(nodes):
    return {
        name: (problems(node).get("not-scraped", "").partition(":")[0], node["gpus"]["scraped"])
        for name, node in nodes.items()
    }


CAUSES = {
    "healthy": ("", 8),
    "renamed": ("", 8),
    "old": ("", 8),
    "few": ("", 8),
    "unknown": ("not a target", 0),
    "down": ("target down", 0),
    "dropped": ("dropped by relabelling", 0),
    "one-dropped": ("dropped by relabelling", 7),
    "unkept": ("dropped by relabelling", 0),
    "stale": ("stale", 0),
}


def test_the_four_causes_are_told_apart(fleet):
    nodes = findings_by_name(fleet, fleet.url)
    assert causes(nodes) == CAUSES
    assert "HTTP response to HTTPS client" in problems(nodes["down"])["not-scraped"]
    assert nodes["one-dropped"]["findings"][0]["gpu"] == gpus_of("one-dropped")[3].uuid


def store_in_front_of(url):
    """As Mimir: a tenant and a token are needed, and there is no list of targets."""

    def answer(request, _):
        path = request.split()[1]
        if "X-Scope-OrgID: team-a\r\n" not in request or "Bearer s3cret\r\n" not in request:
            return response(status=401)
        if not path.startswith("/prometheus/api/v1/query?"):
            return response(status=404)
        with urllib.request.urlopen(url + path.removeprefix("/prometheus")) as upstream:
            return response(upstream.read())

    return answer


def test_a_store_with_a_tenant_and_no_list_of_targets(fleet, serve):
    Path("token").write_text("s3cret")
    store = serve(store_in_front_of(fleet.url))
    args = ["--prometheus-tenant", "team-a", "--prometheus-bearer-token-file", "token"]
    nodes = findings_by_name(fleet, f"{store.target}/prometheus/", *args)
    assert causes(nodes) == CAUSES | {"unkept": ("not a target", 0)}

    store.requests.clear()
    healthy = [fleet.at["healthy"], fleet.at["renamed"], "--expect-gpus=8", "--strict"]
    result = audit(*healthy, "--prometheus", f"{store.target}/prometheus", *args)
    assert (result.code, result.report["gpus"]["scraped"], len(store.requests)) == (0, 16, 4)


def test_googles_service_which_takes_only_exact_names(fleet, serve):
    def answer(request, _):
        path = request.split()[1]
        if "__name__=~" in unquote(path) or "nocache" in path:
            return response(b'{"status":"error","error":"unsupported"}', 400)
        if "/targets" in path:
            return response(status=404)
        with urllib.request.urlopen(fleet.url + path) as upstream:
            return response(upstream.read())

    nodes = findings_by_name(fleet, serve(answer).target)
    assert causes(nodes) == CAUSES | {"unkept": ("not a target", 0)}


@pytest.mark.slow
def test_victoria_metrics_is_asked_as_of_now(serve, tmp_path):
    healthy, unknown = serve(live("a")).target, serve(live("b")).target
    with victoria_metrics(tmp_path, [job("dcgm", healthy)]) as url:
        nodes = audit(healthy, unknown, "--quick", "--prometheus", url).nodes
    assert causes(nodes) == {healthy: ("", 8), unknown: ("not a target", 0)}


def test_a_slow_job_can_be_allowed_for(fleet):
    allowed = ["--prometheus", fleet.url, "--prometheus-max-age", "4m"]
    assert audit(fleet.at["stale"], *allowed).code == 0


@pytest.mark.parametrize(
    ("handler", "cause"),
    [
        (None, "connection refused"),
        (always(status=401), "HTTP 401"),
        (always(b"<html>Grafana</html>"), "not from the Prometheus query API"),
        (always(b'{"status":"error","error":"too many samples"}', 422), "too many samples"),
        (always(b'{"data":{"result":[]},"warnings":["store down"]}'), "incomplete: store down"),
        (always(b'{"data":{"result":[]},"isPartial":true}'), "incomplete"),
    ],
)
def test_a_prometheus_that_cannot_be_asked_is_no_access(serve, handler, cause):
    address = serve(handler).target if handler else f"127.0.0.1:{closed_port()}"
    result = audit(serve(live()).url, "--quick", "--prometheus", address)
    assert (result.code, result.report["gpus"]["scraped"]) == (3, None)
    assert cause in problems(result.report)["no-access"]
    assert problems(result.report["nodes"][0]) == {}


def test_the_real_empty_answer_fails_the_audit(samples, serve):
    empty = serve(always((samples / "prometheus/query-empty.json").read_bytes()))
    result = audit(serve(live()).url, "--quick", "--prometheus", empty.target)
    assert (result.code, [*problems(result.report["nodes"][0])]) == (1, ["not-scraped"])
