"""The commands in the manual's shell blocks."""

import re

from tests.support.command import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def commands_in(*pages):
    """Return each command on one line, without its comment or a here-document's text."""
    text = "".join(page.read_text() for page in pages)
    script = "".join(re.findall(r"^```sh\n(.*?)^```", text, re.DOTALL | re.MULTILINE))
    script = re.sub(r"(?<=<<EOF)\n.*?^EOF$", "", script, flags=re.DOTALL | re.MULTILINE)
    lines = re.sub(r" *\\\n *", " ", script).splitlines()
    return [command for line in lines if (command := re.sub(r"(^| +)# .*", "", line))]
