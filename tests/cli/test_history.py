"""The history, the bundle and the live pages of a real watch with real agents."""

import csv
import io
import json
import os
import tarfile
import urllib.error

import pytest
from playwright.sync_api import expect

from tests.support.browser import browser_page
from tests.support.command import gpuvigil
from tests.support.nvml.machine import Machine
from tests.support.waiting import eventually

TOKEN, JOB, PROCESS = "0123456789abcdef-token", "=cmd()<b>", "<script>"
SERIAL = "1650000000005"


@pytest.fixture
def fleet(agent, watch, tmp_path):
    """GPU 5 of the first node has fallen off the bus, under a job and a process with bad names."""
    (jobs := tmp_path / "jobs").mkdir()
    (jobs / "5").write_text(f"{JOB}\n")
    (tmp_path / "token").write_text(f"{TOKEN}\n")
    broken = agent(
        Machine(tmp_path / "a", "a"), "-c", "200", f"--hpc-job-mapping-dir={jobs}"
    ).ready()
    well = agent(Machine(tmp_path / "b", "b"), "-c", "200").ready()
    names = [f"{it.host}:{it.port}" for it in (broken, well)]
    pools = [{"name": "train", "match": {"nodes": names[0]}}]
    (tmp_path / "policy").write_text(json.dumps({"version": 1, "pools": pools}))
    state = f"--state-dir={tmp_path / 'state'}"
    watcher = watch(*names, state, "--policy=policy", "--history-token-file=token")
    eventually(lambda: set(watcher.states().values()) == {"ok"})
    watcher.sweep(3)
    broken.machine.log(
        f"NVRM: Xid (PCI:{broken.machine.pci(5)}): 79, pid=77, name={PROCESS}, "
        "GPU has fallen off the bus."
    )
    watcher.wait_for(event="affected")
    eventually(lambda: PROCESS in gpuvigil("history", state).out)
    return watcher, names, state, broken


def test_the_commands_and_who_may_see_what(fleet, tmp_path):
    watcher, (name, other), state, broken = fleet
    assert watcher.events(event="affected")[0]["workloads"] == [JOB]
    (served,) = (it for it in json.loads(watcher.get("/history"))["incidents"] if it["xid"])
    assert (served["workloads_on_gpu"], served["serial"], served["pool"]) == (
        [JOB],
        SERIAL,
        "train",
    )

    stranger, paths = {"Host": "watch.example"}, ("/history", "/history?format=csv")
    paths += ("/history?format=html", f"/node?name={name}")
    for path in paths:
        assert SERIAL in watcher.get(path, stranger | {"Authorization": f"Bearer {TOKEN}"})
    for path in (*paths, "/", "/report", "/metrics"):
        text = watcher.get(path, stranger)
        assert [it for it in (SERIAL, "cmd()", "pid=77", "pid 77") if it in text] == []
    for path, status in {
        "/history?workload=x": 403,
        "/login": 401,
        "/history?since=7": 400,
    }.items():
        with pytest.raises(urllib.error.HTTPError, match=str(status)) as refusal:
            watcher.get(path, stranger)
        refusal.value.close()
    assert watcher.metric("history_ok") == 1
    eventually(lambda: f"affected by xid: {JOB} (on that GPU)" in gpuvigil("status", state).out)

    watcher.kill()
    broken.reboot()
    assert "Yes: a GPU failed" in gpuvigil("history", state, "--workload", JOB).out
    assert json.loads(gpuvigil("history", other, state, "--format=json").out)["incidents"] == []
    as_csv = gpuvigil("history", state, "--format=csv", "--pool=train")
    assert next(csv.DictReader(io.StringIO(as_csv.out)))["workloads"] == f"'{JOB}"
    assert "complete since" in as_csv.err
    assert "Did you mean" in gpuvigil("history", f"{name}x", state).err

    (tmp_path / "a.tar.gz").touch(0o644)
    made = gpuvigil("bundle", name, name, state, "-o", "a.tar.gz")
    assert (made.code, (tmp_path / "a.tar.gz").stat().st_mode & 0o777) == (0, 0o600)
    with tarfile.open(tmp_path / "a.tar.gz") as tar:
        files = {it.name.split("/")[1]: tar.extractfile(it).read().decode() for it in tar}
    assert next(iter(files)) == "SUMMARY.txt"
    assert f"serial {SERIAL}, {broken.machine.uuids[5]}" in files["SUMMARY.txt"]
    assert "logs: they cannot be read from here" in files["SUMMARY.txt"]
    assert f"79, pid=77, name={PROCESS}" in files["kernel.log"]
    assert "DCGM_FI_DEV_GPU_TEMP" in files["page.txt"]
    assert json.loads(files["agent-report.json"])["node"] == "a"
    assert json.loads(files["history.json"])["incidents"][0]["xid"] == 79
    assert gpuvigil("bundle", "nobody", name, state, "-o", "b.tar.gz").code == 2

    (tmp_path / "state/history-1.json.gz").write_text("damaged")
    damaged = gpuvigil("history", state)
    assert (damaged.code, "cannot read history-1.json.gz" in damaged.out) == (3, True)


@pytest.mark.slow
@pytest.mark.parametrize(("width", "scheme"), [(1280, "light"), (375, "dark")])
def test_the_pages_in_a_browser(fleet, tmp_path, width, scheme):
    """With SCREENSHOTS=FOLDER, it saves a picture of each page."""
    watcher, (name, other), state, _ = fleet
    with browser_page(width, color_scheme=scheme) as (page, requests):

        def look(title):
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert page.locator("body script, main b:text-is('')").count() == 0
            if folder := os.environ.get("SCREENSHOTS"):
                page.screenshot(path=f"{folder}/{title}-{scheme}.png", full_page=True)

        page.goto(watcher.url)
        tiles = page.locator("main .node b")
        expect(page.locator("#troubled i").nth(5)).to_have_class("faulty")
        look("fleet")
        page.keyboard.press("/")
        page.keyboard.type(other)
        expect(tiles).to_have_text([other])
        page.get_by_role("searchbox").fill("")
        for label, value, due in (
            ("State", "ok", other),
            ("Pool", "train", name),
            ("Finding", "xid", name),
        ):
            expect(tiles).to_have_count(2)
            page.get_by_label(label).select_option(value)
            expect(tiles).to_have_text([due])
            page.get_by_label(label).select_option("")

        expect(tiles).to_have_count(2)
        page.get_by_role("button").focus()
        page.keyboard.press("Tab")
        shown = page.inner_text("header p")
        expect(page.locator("header p")).not_to_have_text(shown, timeout=20_000)
        page.keyboard.press("Enter")
        expect(page.locator("h1")).to_have_text(f"FAULTY {name}")
        expect(page.locator("#gpus li").nth(5)).to_contain_text(SERIAL)
        expect(page.locator("#timeline")).to_contain_text(
            f"{JOB} (on that GPU), the process {PROCESS}"
        )
        look("node")

        page.get_by_role("link", name="History").click()
        expect(page.get_by_role("img")).to_have_count(3)
        look("history")
        page.get_by_label("Workload").fill(JOB)
        expect(page.locator("h1")).to_have_text(f"Yes: a GPU failed while {JOB} had it.")
        assert all(it.startswith(watcher.url) for it in requests)

        watcher.kill()
        expect(page.get_by_role("alert")).to_contain_text("OLD DATA", timeout=20_000)

        gpuvigil("history", state, "--format=html", "--since=5m", "-o", "saved.html")
        requests.clear()
        page.goto((tmp_path / "saved.html").as_uri())
        expect(page.locator(".timeline")).to_contain_text(f"name={PROCESS}")
        assert (page.locator("script").count(), len(requests)) == (0, 1)
        look("saved")
