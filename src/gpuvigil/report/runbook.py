"""Renders the runbook of the alerts, `docs/alerts.md`, as one HTML page."""

from functools import cache
from itertools import pairwise
from pathlib import Path

_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta name="color-scheme" content="light dark">
<title>gpuvigil runbook</title>
<body style="max-width: 50em; margin: 2em auto; padding: 0 1em; font: 16px/1.5 system-ui">
<p><a href=".">The live report</a></p>
{}
"""


@cache
def render_runbook() -> str:
    # Most watches never serve this page, so they need not load the library.
    from markdown_it import MarkdownIt

    markdown = MarkdownIt()
    text = Path(__file__).with_name("runbook.md").read_text("utf-8")
    tokens = markdown.parse(text[text.index("## Runbook") :])
    for token, following in pairwise(tokens):
        if token.type == "heading_open":
            token.attrSet("id", following.content.lower())
        # The other pages of the manual are not served.
        if following.children:
            following.children = [it for it in following.children if "link_" not in it.type]
    return _PAGE.format(markdown.renderer.render(tokens, markdown.options, {}))
