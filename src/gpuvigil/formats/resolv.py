"""Detects a resolv.conf that a kubelet wrote, which shows that we run in a pod."""

import re


def pod_domain(text: str) -> str | None:
    """Return a search domain such as `team-a.svc.cluster.local`. It still works after `su -`."""
    lines = (re.split("[#;]", line)[0].split() for line in text.splitlines())
    searches = [words[1:] for words in lines if words[:1] == ["search"]]
    # As for the resolver, the last line counts.
    return next((it for it in searches[-1] if ".svc." in it.lower()), None) if searches else None
