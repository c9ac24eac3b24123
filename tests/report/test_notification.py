import asyncio
from collections import Counter

from apprise.plugins.pagerduty import PAGERDUTY_API_LOOKUP
from hypothesis import given
from hypothesis import strategies as st

from gpuvigil.app.notifier import Notifier
from gpuvigil.clients.notify import Destination
from gpuvigil.core.model.events import Event, EventType
from gpuvigil.report.notification import notification
from tests.support.clock import virtual

HOSTILE = "pod @channel <!everyone> <@U123> <https://evil.example|click> <b>x</b>\nforged"


def raised(node="n1", detail="XID 79"):
    return Event(EventType.RAISED, node, "xid", detail)


def message(*events, longest=3500):
    return notification(events, 0, lambda _: "", (), longest)


def test_a_label_stays_text_in_slack(chat):
    slack = Destination("https://hooks.slack.com/services/T0A1/B0A1/abc123", 1)
    text = message(raised(detail=HOSTILE))
    assert slack.service.webhook_url.startswith("https://hooks.slack.com")
    slack.service.webhook_url = chat.url
    asyncio.run(slack.send(text.title, text.body, text.level))
    (sent,) = chat.messages
    body = sent["attachments"][0]["text"]
    assert "@\u200bchannel &lt;!everyone&gt;" in body
    assert not {"<", ">"} & {*body}
    assert "\nforged" not in body
    assert sent["mrkdwn"] is False


@given(st.lists(st.text(max_size=400), min_size=1, max_size=20), st.integers(160, 2000))
def test_the_command_always_fits(details, longest):
    body = message(*(raised(detail=it) for it in details), longest=longest).body
    assert len(body) <= longest
    assert body.endswith("`gpuvigil status n1`")


class Sender:
    title, longest_body = "fake", 3500

    def __init__(self, works_from=0):
        self.works_from, self.tries, self.bodies = works_from, 0, []

    async def send(self, _title, body, _level):
        self.tries += 1
        if works := asyncio.get_running_loop().time() >= self.works_from:
            self.bodies.append(body)
        return works


async def storm(sender, seconds):
    notifier = Notifier(sender, lambda _: "", (), Counter())
    task = asyncio.create_task(notifier.run())
    for second in range(seconds):
        notifier.add(raised(f"n{second}"))
        await asyncio.sleep(1)
    await asyncio.sleep(3600)
    task.cancel()


@virtual
async def test_a_long_storm_gives_about_one_message_a_minute():
    await storm(sender := Sender(), 1800)
    assert 15 <= len(sender.bodies) <= 30
    assert "-1799]" in sender.bodies[-1]


@virtual
async def test_an_hour_of_failures_loses_nothing():
    await storm(sender := Sender(asyncio.get_running_loop().time() + 3600), 600)
    (body,) = sender.bodies
    assert "xid on 600 nodes: n[0-599]" in body
    assert sender.tries < 25


def test_pagerduty_gets_a_summary_within_its_limit(chat, monkeypatch):
    pager = Destination("pagerduty://key123@api123", 1)
    monkeypatch.setitem(PAGERDUTY_API_LOOKUP, pager.service.region_name, chat.url)
    text = message(*(raised(detail=f"{n} " * 200) for n in range(9)), longest=pager.longest_body)
    assert asyncio.run(pager.send(text.title, text.body, text.level))
    (sent,) = chat.messages
    assert len(sent["payload"]["summary"]) <= 1024
    assert sent["payload"]["summary"].endswith("`gpuvigil status n1`")
    assert sent["payload"]["severity"] == "critical"


def test_a_finding_that_has_come_back_is_not_shown_as_ended():
    a, b = (Event(EventType.CLEARED, node, "xid", "ended: XID 79") for node in "ab")
    lines = message(a, raised("a"), raised("b"), b).body.splitlines()
    assert lines[:-1] == ["a: xid: XID 79", "b: xid: XID 79", "b: xid ended: XID 79"]
