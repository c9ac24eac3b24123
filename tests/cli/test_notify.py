"""--notify, against servers that are slow, down and rate-limited."""

import shlex
import sys
from pathlib import Path

from gpuvigil.sim.gpu import gpus_of
from gpuvigil.sim.page import render_page
from tests.support.command import gpuvigil
from tests.support.on_call import receiver
from tests.support.servers import always, closed_port, live, response
from tests.support.waiting import eventually

FAST = ("--collect-interval=300ms", "--grace=0", "--state-dir=state", "--expect-gpus=8")


def test_bad_servers_delay_neither_a_repair_nor_each_other(serve, watch, chat):
    frozen, fresh, port = response(render_page(gpus_of("a"), 0)), live("a"), closed_port()
    exporter = serve(lambda *_: fresh() if Path("restarted").exists() else frozen)
    with receiver() as slow, receiver() as limited:
        slow.answers.clear()
        limited.status = 429
        urls = (slow.url, limited.url, f"http://127.0.0.1:{port}/hook?token=hunter2", chat.url)
        Path("urls").write_text("# on call\r\n" + "  # ops\r\n".join(urls))
        restart = shlex.join([sys.executable, "-c", "open('restarted', 'w')"])
        watcher = watch(
            exporter.target, "--notify-file=urls", "--repair", "--restart-command", restart, *FAST
        )
        watcher.wait_for(action="cured")
        chat.wait_for("cured for exporter-frozen")
        eventually(lambda: slow.tries and len(limited.tries) > 1)
        assert (watcher.metric("notify_ok"), slow.messages, limited.messages) == (0, [], [])

        limited.status = 200
        slow.answers.set()
        with receiver(port) as late:
            for server in (slow, limited, late):
                assert "exporter-frozen: no energy counter" in server.wait_for("exporter-frozen")
                server.wait_for("cured for exporter-frozen")
            assert late.tries[0] == "/hook?token=hunter2"
            eventually(lambda: watcher.metric("notify_ok") == 1)
    assert "URL 3 (JSON) did not take a message" in watcher.log
    assert "hunter2" not in watcher.log


def test_a_storm_is_one_message(serve, watch, chat):
    targets = [serve(always(status=500)).target for _ in range(40)]
    watch(*targets, *FAST, env={"GPUVIGIL_WATCH_NOTIFY": chat.url})
    assert " on 40 nodes: " in chat.wait_for("and 39 other nodes")
    assert len(chat.messages) == 1


def test_a_url_that_is_not_valid_is_refused_and_not_repeated():
    result = gpuvigil("watch", "127.0.0.1:1", "--notify=slak://hunter2/x", "--state-dir=state")
    assert (result.code, "URL 1 is not valid" in result.err) == (2, True)
    assert "hunter2" not in result.err


def test_a_strange_answer_does_not_bring_the_url_into_the_log(serve, watch):
    receiver = serve(always(headers="no colon here\r\n"))
    watcher = watch(f"127.0.0.1:{closed_port()}", f"--notify={receiver.url}/hunter2", *FAST)
    eventually(lambda: watcher.metric("notifications_total", outcome="sent"))
    assert "hunter2" not in watcher.log
