"""Finds the cluster and the user: from kubeconfig files as kubectl does, or from inside a pod."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from gpuvigil.clients.files import read_file
from gpuvigil.core.errors import InputError
from gpuvigil.core.text import listed
from gpuvigil.formats.text import UnreadableError, decode
from gpuvigil.formats.yaml_text import read_yaml

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")

Shape = TypeVar("Shape")


class Server(Struct, frozen=True, rename="kebab"):
    server: str
    certificate_authority: str | None = None
    certificate_authority_data: str | None = None
    insecure_skip_tls_verify: bool = False
    tls_server_name: str | None = None
    proxy_url: str | None = None


class Variable(Struct, frozen=True):
    name: str
    value: str


class Plugin(Struct, frozen=True, rename="camel"):
    api_version: str
    command: str
    args: list[str] | None = None
    env: list[Variable] | None = None
    install_hint: str | None = None
    provide_cluster_info: bool = False
    interactive_mode: str = "IfAvailable"


class Provider(Struct, frozen=True):
    config: dict[str, str] | None = None


class User(Struct, frozen=True, rename="kebab"):
    token: str | None = None
    token_file: str | None = field(name="tokenFile", default=None)
    username: str | None = None
    password: str | None = None
    client_certificate: str | None = None
    client_certificate_data: str | None = None
    client_key: str | None = None
    client_key_data: str | None = None
    exec: Plugin | None = None
    auth_provider: Provider | None = None
    impersonate: str | None = field(name="as", default=None)
    as_groups: list[str] | None = None


class _Context(Struct, frozen=True):
    cluster: str
    user: str | None = None


class Kubeconfig(Struct, frozen=True):
    server: Server
    user: User
    namespace: str = "default"
    """Inside a cluster, our pod's namespace."""
    in_cluster: bool = False
    kubectl: tuple[str, ...] = ("kubectl",)
    """The kubectl command, with flags, that remedies show for this cluster."""
    files: tuple[Path, ...] = ()
    context: str = ""


def is_configured(environment: Mapping[str, str], account: Path = SERVICE_ACCOUNT) -> bool:
    return bool(_default_files(environment)) or _in_pod(environment, account)


def load_kubeconfig(
    path: Path | None,
    context: str | None,
    environment: Mapping[str, str],
    account: Path = SERVICE_ACCOUNT,
) -> Kubeconfig:
    """Load the named or the default kubeconfig. Raises InputError."""
    files = [path] if path else _default_files(environment)
    if not files and not context and _in_pod(environment, account):
        return _pod_config(environment, account)
    if not files:
        raise InputError("there is no kubeconfig: give --kubeconfig, or set KUBECONFIG")

    config = _from_files(files, context)
    flags = [
        *([f"--kubeconfig={path}"] if path else []),
        *([f"--context={context}"] if context else []),
    ]
    return replace(config, kubectl=("kubectl", *flags))


def read_again(config: Kubeconfig) -> Kubeconfig:
    """Read the files again, because login tools rewrite them. Ignore a change of the server."""
    with suppress(InputError):
        fresh = _from_files(config.files, config.context) if config.files else config
        return fresh if fresh.server.server == config.server.server else config
    return config


def _from_files(files: Sequence[Path], context: str | None) -> Kubeconfig:
    documents = {file: _read(file) for file in files}
    where = listed([str(file) for file in files])
    name = context or next(
        filter(None, (it.get("current-context") for it in documents.values())), ""
    )
    if not name:
        raise InputError(f"kubeconfig {where} has no current context: give --context")
    chosen, _ = _entry(documents, "context", str(name), _Context)
    server, folder = _entry(documents, "cluster", chosen.cluster, Server)
    server = replace(
        server,
        server=_server_url(server.server, where),
        certificate_authority=_beside(folder, server.certificate_authority),
    )
    user = _anchored(*_entry(documents, "user", chosen.user, User)) if chosen.user else User()
    return Kubeconfig(server, user, files=tuple(files), context=str(name))


def _default_files(environment: Mapping[str, str]) -> list[Path]:
    if named := [
        Path(name) for name in environment.get("KUBECONFIG", "").split(os.pathsep) if name
    ]:
        # kubectl skips missing files. If all are missing, reading the first gives the error.
        return [file for file in named if file.exists()] or named[:1]
    home = Path(environment.get("HOME", "/"), ".kube/config")
    return [home] if os.path.exists(home) else []  # noqa: PTH110 - a closed folder is no error


def _in_pod(environment: Mapping[str, str], account: Path) -> bool:
    return "KUBERNETES_SERVICE_HOST" in environment and (account / "token").exists()


def _pod_config(environment: Mapping[str, str], account: Path) -> Kubeconfig:
    host = environment["KUBERNETES_SERVICE_HOST"]
    address = f"[{host}]" if ":" in host else host
    url = f"https://{address}:{environment.get('KUBERNETES_SERVICE_PORT', '443')}"
    return Kubeconfig(
        Server(url, str(account / "ca.crt")),
        User(token_file=str(account / "token")),
        namespace=decode(read_file(account / "namespace")).strip(),
        in_cluster=True,
    )


def _read(file: Path) -> dict[str, Any]:
    try:
        document = read_yaml(decode(read_file(file)))
    except UnreadableError as error:
        raise InputError(f"kubeconfig {file} cannot be read: {error}") from None
    if not isinstance(document, dict | None):
        raise InputError(f"{file} is not a kubeconfig: it has no clusters, users and contexts")
    return document or {}


def _entry(
    documents: Mapping[Path, dict[str, Any]], kind: str, name: str, shape: type[Shape]
) -> tuple[Shape, Path]:
    """Return the first entry with that name, and the folder that its paths are relative to."""
    names = []
    for file, document in documents.items():
        for entry in _mappings(document.get(f"{kind}s")):
            names.append(str(entry.get("name")))
            if names[-1] == name:
                try:
                    return msgspec.convert(entry.get(kind) or {}, shape), file.absolute().parent
                except msgspec.ValidationError as error:
                    raise InputError(f"kubeconfig {file}, {kind} {name}: {error}") from None
    known = f"; it has {listed(names)}" if names else ""
    raise InputError(f"kubeconfig {next(iter(documents))} has no {kind} named {name}{known}")


def _mappings(entries: object) -> Iterable[dict[str, Any]]:
    return [it for it in entries if isinstance(it, dict)] if isinstance(entries, list) else []


def _server_url(text: str, where: str) -> str:
    url = text if "://" in text else f"https://{text}"
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or "@" in url:
        raise InputError(f"kubeconfig {where}: the cluster's server is not a plain http(s) address")
    return url.rstrip("/")


def _beside(folder: Path, name: str | None) -> str | None:
    return name and str(folder / name)


def _anchored(user: User, folder: Path) -> User:
    plugin = user.exec
    if plugin and "/" in plugin.command:
        plugin = replace(plugin, command=str(folder / plugin.command))
    return replace(
        user,
        token_file=_beside(folder, user.token_file),
        client_certificate=_beside(folder, user.client_certificate),
        client_key=_beside(folder, user.client_key),
        exec=plugin,
    )
