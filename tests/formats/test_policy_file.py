import json

import jsonschema
import pytest
import yaml

from gpuvigil.core.errors import InputError
from gpuvigil.core.model.labels import packed, selects
from gpuvigil.formats.policy_file import policy_schema, read_policy
from gpuvigil.formats.selector import parse_selector
from gpuvigil.formats.text import UnreadableError
from tests.support.command import ROOT

GOOD = """\
version: 1
xids:
  harmless: [63, "94"]
  fatal: [13]
budgets:
  quarantine: 12.5%
pools:
  - name: "no"
    match: {labels: {spot: no, rack: 07, role: }, partition: long}
    budgets: {quarantine: 2}
  - name: rest
    match: {nodes: "gpu[08-10], login"}
"""
BOMB = "version: 1\nx0: &a0 [1, 1, 1, 1, 1, 1, 1, 1, 1]\n" + "".join(
    f"x{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12)
)


def test_values_are_read_as_they_are_written():
    policy = read_policy(GOOD)
    first, rest = (entry.pool for entry in policy.pools)
    assert (policy.xids.harmless, policy.budgets.quarantine) == ((63, 94), "12.5%")
    assert (first.name, first.labels) == ("no", ("rack=07", "role=", "spot=no"))
    assert first.quarantine.of(100) == 2
    assert rest.nodes == {"gpu08", "gpu09", "gpu10", "login"}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "it needs the key `version`"),
        ("version: 2\nnew: 1", "line 1, `version`: it is 2, and this release reads version 1"),
        ("version: 1\nxids: {}\n\nxids: {}", "line 4: `xids` is given twice, also in line 2"),
        ("version: 1\nxids:\n  fatal: [1]\n  fatal: [2]", "line 4: `xids.fatal` is given twice"),
        ("version: 1\nxids: {fatal: [48], harmless: [48]}", "line 2, `xids`: XID 48 is in both"),
        (
            "version: 1\nxids:\n  fatal: []\n  harmles: [1]",
            "line 4, `xids`: there is no key `harmles`",
        ),
        (
            "version: 1\nxids:\n  fatal:\n  - 1\n  - x",
            r"line 5, `xids.fatal\[1\]`: expected a whole",
        ),
        ("version: 1\nbudgets:\n  quarantine: 101%", "line 3, `budgets`: `quarantine` is '101%'"),
        ("version: 1\nbudgets: {quarantine: 0}", "give a number of nodes from 1"),
        ("version: 1\nbudgets: {quarantine: 0.1}", "give a number of nodes from 1"),
        ("version: 1\npools: [{name: a, match: {}}]", "give `labels`, `partition` or `nodes`"),
        (GOOD.replace("long", ""), "line 9, .*partition`: expected a value"),
        (GOOD.replace("rest", '"no"'), "line 11, .*two pools are named no"),
        (
            GOOD + "  - {name: c, match: {nodes: gpu09}}",
            "line 13, .*rest matches all of them first",
        ),
        ("version: 1\nxids: {fatal: [063]}", "line 2, .*expected a whole number"),
        ("version: 1\n---\nversion: 1", "line 2 is not valid YAML"),
        ("version: 1\n\txids: {}", "line 2 is not valid YAML"),
        ("version: 1\npools: &a [*a]", "past the limit"),
        pytest.param(BOMB, "with its aliases expanded, the file is past the limit", id="bomb"),
    ],
)
def test_a_refusal_names_the_line_and_the_cause(text, words):
    with pytest.raises(UnreadableError, match=words):
        read_policy(text)


def test_the_published_schema_is_that_of_the_file():
    schema = json.loads((ROOT / "docs/policy.schema.json").read_text())
    assert schema == json.loads(json.dumps(policy_schema()))
    example = (ROOT / "docs/policy.md").read_text().split("```yaml\n")[1].split("```")[0]
    assert read_policy(example).pools
    jsonschema.validate(yaml.safe_load(example), schema)
    for wrong in ({"xids": {"harmles": []}}, {"budgets": {"quarantine": "ten"}}, {"version": 2}):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate({"version": 1} | wrong, schema)


@pytest.mark.parametrize(
    ("selector", "matches"),
    [
        ("pool=a", True),
        ("pool==a, nvidia.com/gpu", True),
        ("pool=", False),
        ("poo", False),
        ("pool!=a", False),
        ("zone!=x", True),
        ("pool in (b, a),!spot", True),
        ("pool notin (a)", False),
        ("!pool", False),
    ],
)
def test_selectors(selector, matches):
    assert selects(parse_selector(selector), packed({"pool": "a", "nvidia.com/gpu": ""})) is matches


@pytest.mark.parametrize("selector", ["", "=a", "a b", "a in ()", "a in (b", "a=b=c"])
def test_what_is_no_selector_is_refused(selector):
    with pytest.raises(InputError, match="is not a label selector"):
        parse_selector(selector)
