"""A real Prometheus or VictoriaMetrics that scrapes every second."""

import json
import shutil
import subprocess
import urllib.parse
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support.command import ROOT
from tests.support.kubernetes.control_plane import TOOLS
from tests.support.servers import closed_port
from tests.support.waiting import eventually


def job(name, *targets, **settings):
    return {"job_name": name, "static_configs": [{"targets": list(targets)}], **settings}


def query(url, expression):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    address = f"{url}/api/v1/query?nocache=1&query={urllib.parse.quote(expression)}"
    try:
        with opener.open(address, timeout=30) as response:
            return json.load(response)["data"]["result"]
    except OSError as error:
        with suppress(AttributeError):
            error.close()
        return []


@contextmanager
def prometheus(folder, jobs, prefix="", interval="1s", launcher=()):
    """Yield its URL and its process, once each target was scraped a few times."""
    config = {"global": {"scrape_interval": interval}, "scrape_configs": jobs}
    Path(folder, "prometheus.yml").write_text(json.dumps(config))
    address = f"127.0.0.1:{closed_port()}"
    url = f"http://{address}{prefix}"
    command = [
        *launcher,
        TOOLS / "prometheus",
        f"--config.file={folder}/prometheus.yml",
        f"--storage.tsdb.path={folder}/data",
        f"--web.listen-address={address}",
        f"--web.external-url={url}",
    ]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            eventually(lambda: query(url, "min(count_over_time(up[5m])) > 2"), 180)
            yield url, process
        finally:
            process.kill()


@contextmanager
def victoria_metrics(folder, jobs):
    """Yield its URL, once each target was scraped a few times."""
    config = {"global": {"scrape_interval": "1s"}, "scrape_configs": jobs}
    Path(folder, "scrape.yml").write_text(json.dumps(config))
    address = f"127.0.0.1:{closed_port()}"
    command = [
        shutil.which("victoria-metrics") or ROOT / ".tools/debian/usr/bin/victoria-metrics",
        f"-promscrape.config={folder}/scrape.yml",
        f"-storageDataPath={folder}/data",
        f"-httpListenAddr={address}",
    ]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            eventually(lambda: query(f"http://{address}", "min(count_over_time(up[5m])) > 2"), 120)
            yield f"http://{address}"
        finally:
            process.kill()
