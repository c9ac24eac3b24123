"""Parses lists of targets with labels: Prometheus's file_sd and http_sd, and Ansible's JSON."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
from msgspec import Struct

from gpuvigil.core.model.labels import packed
from gpuvigil.core.text import clipped
from gpuvigil.formats.plain_yaml import read_plain_yaml
from gpuvigil.formats.target_list import Entry
from gpuvigil.formats.text import BLANKS, UnreadableError

GPUS, PORT = "gpuvigil_expect_gpus", "gpuvigil_port"
_NAME_LABELS = ("node", "nodename", "hostname", "instance")
# A name becomes an argument of the user's commands, which may pass it to a remote shell.
_NAME = re.compile(r"\w[\w.:-]{0,252}", re.ASCII)
_PATH = re.compile(r"/[\w./-]*", re.ASCII)
_JSON = re.compile(r"\{|\[\s*+(?:[{\]\"]|\Z)")
_YAML = re.compile(r"^[ \t\xa0-]*+\{?[\"']?(?:targets|labels)[\"']?\s*+:(?!\d)|^\[\]", re.MULTILINE)
_MOST_YAML_KIB = 4096


class _Group(Struct, forbid_unknown_fields=True):
    targets: list[str] | None = None
    labels: dict[str, str | int | float | bool] | None = None


class _AnsibleGroup(Struct):
    hosts: list[Any] = []
    children: list[Any] = []
    vars: dict[str, Any] = {}


class _AnsibleMeta(Struct):
    hostvars: dict[str, dict[str, Any]] = {}


def read_target_groups(text: str) -> list[Entry] | None:
    """Return None if the text is in none of these formats. Raises UnreadableError."""
    text = text.strip(BLANKS + "\n") if _JSON.match(text.lstrip(BLANKS + "\n")) else text
    try:
        if _JSON.match(text):
            document = msgspec.json.decode(text.replace("\xa0", " "))
        elif _YAML.search(text):
            document = read_plain_yaml(text, _MOST_YAML_KIB)[0]
        else:
            return None
        if isinstance(document, dict) and {"_meta", "all"} & document.keys():
            return list(_of_ansible(document))
        return list(_of_prometheus(msgspec.convert(document, list[_Group])))
    except (msgspec.DecodeError, msgspec.ValidationError, RecursionError) as error:
        raise UnreadableError(clipped(str(error).replace("`$", "`"), 200)) from None


def _of_prometheus(groups: list[_Group]) -> Iterator[Entry]:
    for group in groups:
        labels = {key: _text(value) for key, value in (group.labels or {}).items()}
        scheme, path = labels.get("__scheme__", ""), labels.get("__metrics_path__", "")
        if path and not _PATH.fullmatch(path):
            raise UnreadableError(f"__metrics_path__ is {clipped(path)!r}, which is not a path")
        targets, shared = [it.strip(BLANKS) for it in group.targets or ()], packed(labels)
        # Several targets share a group's labels, so those can name only a single one.
        names = (labels.get(it, "") for it in _NAME_LABELS if len(targets) == 1)
        name = next(filter(_NAME.fullmatch, names), "")
        for target in targets:
            if "://" in target or "/" in target:
                raise UnreadableError(f"the target {clipped(target)!r} must be HOST or HOST:PORT")
            yield Entry(0, target, _number(labels, GPUS), name, shared, scheme, path=path)


def _of_ansible(document: dict[str, Any]) -> Iterator[Entry]:
    """A host's labels are its plain variables, and "true" for each of its groups."""
    variables = msgspec.convert(document.pop("_meta", {}), _AnsibleMeta).hostvars
    groups = msgspec.convert(document, dict[str, _AnsibleGroup])
    if any(group.vars for group in groups.values()):
        raise UnreadableError("its groups have variables: run ansible-inventory without --export")
    parents, groups_of = defaultdict[str, set[str]](set), defaultdict[str, set[str]](set)
    for name, group in groups.items():
        for child in group.children:
            parents[_text(child)].add(name)
        for host in group.hosts:
            groups_of[_text(host)].add(name)
    for host, own in groups_of.items():
        while more := set[str]().union(*(parents[it] for it in own)) - own:
            own |= more
        if not _NAME.fullmatch(host):
            raise UnreadableError(f"{clipped(host)!r} is not a host name")
        values = {key: _text(value) for key, value in variables.get(host, {}).items()}
        # These can be passwords.
        labels = {key: it for key, it in values.items() if it and not key.startswith("ansible_")}
        labels = dict.fromkeys(sorted(own), "true") | labels
        address = values.get("ansible_host") or values.get("ansible_ssh_host") or host
        yield Entry(
            0, address, _number(values, GPUS), host, packed(labels), port=_number(values, PORT)
        )


def _text(value: object) -> str:
    """Return a scalar as a label's value, and "" for anything else."""
    if isinstance(value, dict):
        value = value.get("__ansible_unsafe")
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, str | int | float) else ""


def _number(labels: Mapping[str, str], key: str) -> int | None:
    if not (text := labels.get(key, "").strip()):
        return None
    if not (re.fullmatch(r"[0-9]{1,5}", text) and 0 < int(text) < 65536):
        raise UnreadableError(f"{key} is {clipped(text, 20)!r}, which is not a number from 1")
    return int(text)
