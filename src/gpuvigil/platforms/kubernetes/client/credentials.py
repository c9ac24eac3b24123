"""Turns a kubeconfig's user into headers and TLS settings, and renews them when they expire."""

import asyncio
import base64
import ipaddress
import json
import os
import ssl
import sys
import tempfile
import time
import urllib.request
from contextlib import ExitStack, suppress
from datetime import datetime
from pathlib import Path
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct

from gpuvigil.clients.access import Access, basic_auth, bearer_auth, tls_context
from gpuvigil.clients.files import read_secret
from gpuvigil.core.errors import InputError, TemporaryError
from gpuvigil.core.text import clipped, span
from gpuvigil.platforms.kubernetes.client.kubeconfig import (
    Kubeconfig,
    Plugin,
    Server,
    User,
    read_again,
)

_PLUGIN_VERSIONS = ("client.authentication.k8s.io/v1", "client.authentication.k8s.io/v1beta1")
_PLUGIN_TIMEOUT = 30.0
_LOGIN_TIMEOUT = 300.0
# The kubelet rotates a pod's token file long before the token expires.
_REREAD_AFTER = 60.0


class _Issued(Struct, rename="camel"):
    token: str | None = None
    client_certificate_data: str | None = None
    client_key_data: str | None = None
    expiration_timestamp: datetime | None = None


class _ExecCredential(Struct):
    status: _Issued


class Credentials:
    def __init__(self, config: Kubeconfig) -> None:
        self._config = config
        self._access: Access | None = None
        self._good_until = 0.0
        self._renewing = asyncio.Lock()

    @property
    def renewable(self) -> bool:
        return bool(self._config.files or self._config.user.exec or self._config.user.token_file)

    async def access(self, refused: Access | None = None) -> Access:
        """Return credentials.

        To renew them after a 401, pass the refused ones. Raises InputError.
        """
        async with self._renewing:
            if self._access in (None, refused) or time.time() >= self._good_until:
                self._access, self._good_until = await self._renew()
            assert self._access
            return self._access

    async def _renew(self) -> tuple[Access, float]:
        before = self._config
        self._config = read_again(before) if self._access else before
        server, user = self._config.server, self._config.user
        issued, good_until = _Issued(), float("inf")
        if user.token_file:
            issued.token = read_secret(Path(user.token_file))
            good_until = time.time() + _REREAD_AFTER
        elif user.exec and not user.token:
            issued = await _run_plugin(user.exec, server)
            if issued.expiration_timestamp:
                good_until = issued.expiration_timestamp.timestamp()

        # Connections are pooled by their TLS context, so it is kept unless the certificate is new.
        has_certificate = (
            issued.client_certificate_data
            or user.client_certificate_data
            or user.client_certificate
        )
        keep_tls = not has_certificate and server == before.server
        tls = self._access.tls if self._access and keep_tls else _tls(server, user, issued)
        return Access(
            tls, server.tls_server_name, _headers(user, issued), _proxies(server)
        ), good_until


def _headers(user: User, issued: _Issued) -> dict[str, str]:
    provided = (user.auth_provider and user.auth_provider.config) or {}
    headers = {"Impersonate-User": user.impersonate} if user.impersonate else {}
    if groups := user.as_groups:
        if len(groups) > 1:
            raise InputError("kubeconfig: as-groups with more than one group is not supported")
        headers["Impersonate-Group"] = groups[0]
    if token := issued.token or user.token or provided.get("id-token"):
        return headers | bearer_auth(token)
    if user.username:
        return headers | basic_auth(user.username, user.password or "")
    return headers


def _tls(server: Server, user: User, issued: _Issued) -> ssl.SSLContext:
    # OpenSSL loads a client certificate only from a file, so use a private temporary folder. Create
    # it only if needed: a pod's root may be read-only.
    with ExitStack() as stack:
        folder = ""

        def file(
            name: str, data: str | None, path: str | None, pem: str | None = None
        ) -> Path | None:
            nonlocal folder
            if not pem and not data:
                return Path(path) if path else None
            try:
                folder = folder or stack.enter_context(tempfile.TemporaryDirectory())
                Path(folder, name).write_bytes(
                    pem.encode() if pem else base64.b64decode(data or "")
                )
            except ValueError:
                raise InputError(f"kubeconfig: {name} is not base64") from None
            except OSError as error:
                raise InputError(f"{name} needs a temporary file: {error.strerror}") from None
            return Path(folder, name)

        try:
            return tls_context(
                file(
                    "certificate-authority-data",
                    server.certificate_authority_data,
                    server.certificate_authority,
                ),
                file(
                    "client-certificate-data",
                    user.client_certificate_data,
                    user.client_certificate,
                    issued.client_certificate_data,
                ),
                file(
                    "client-key-data", user.client_key_data, user.client_key, issued.client_key_data
                ),
                verify=not server.insecure_skip_tls_verify,
            )
        except InputError as error:
            cause = str(error).replace(folder and f"{folder}/", "").removeprefix("kubeconfig: ")
            raise InputError(f"kubeconfig: {cause}") from None


def _proxies(server: Server) -> dict[str, str]:
    """Choose a proxy as kubectl does: the cluster's, else the environment's, never for loopback."""
    if server.proxy_url:
        if server.proxy_url.startswith("socks"):
            raise InputError("kubeconfig: a SOCKS proxy-url is not supported; use `kubectl proxy`")
        return {"http": server.proxy_url, "https": server.proxy_url}
    host = urlsplit(server.server).hostname or ""
    proxies = urllib.request.getproxies_environment()
    with suppress(ValueError):
        address = ipaddress.ip_address(host)
        # Go, unlike urllib, takes address ranges in NO_PROXY, and clusters rely on that.
        ranges = [it.strip() for it in proxies.get("no", "").split(",") if "/" in it]
        if address.is_loopback or any(address in ipaddress.ip_network(it, False) for it in ranges):
            return {}
    return {} if host == "localhost" else proxies


async def _run_plugin(plugin: Plugin, server: Server) -> _Issued:
    name = f"the kubeconfig's credential plugin {plugin.command}"
    if plugin.api_version not in _PLUGIN_VERSIONS:
        raise InputError(f"{name} speaks {plugin.api_version}; only v1 and v1beta1 are supported")
    interactive = (
        plugin.interactive_mode != "Never" and sys.stdin is not None and sys.stdin.isatty()
    )
    if plugin.interactive_mode == "Always" and not interactive:
        raise InputError(f"{name} needs a terminal")
    spec: dict[str, object] = {"interactive": interactive}
    if plugin.provide_cluster_info:
        spec["cluster"] = {key: it for key, it in msgspec.to_builtins(server).items() if it}
    info = {"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": spec}
    variables = {variable.name: variable.value for variable in plugin.env or ()}

    try:
        process = await asyncio.create_subprocess_exec(
            plugin.command,
            *plugin.args or (),
            env={**os.environ, **variables, "KUBERNETES_EXEC_INFO": json.dumps(info)},
            stdin=None if interactive else asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=None if interactive else asyncio.subprocess.PIPE,
        )
    except OSError as error:
        hint = " ".join((plugin.install_hint or "").split())
        raise InputError(f"{name} cannot be run: {error.strerror}. {hint}".strip()) from None
    timeout = _LOGIN_TIMEOUT if interactive else _PLUGIN_TIMEOUT
    try:
        output, complaint = await asyncio.wait_for(process.communicate(), timeout)
    except TimeoutError:
        raise TemporaryError(f"{name} gave no answer within {span(timeout)}") from None
    finally:
        with suppress(ProcessLookupError):
            process.kill()
    if process.returncode:
        said = " ".join((complaint or b"").decode(errors="replace").split())
        raise TemporaryError(
            f"{name} exited with {process.returncode}. {clipped(said, 300)}".strip()
        )
    with suppress(msgspec.DecodeError, UnicodeError):
        issued = msgspec.json.decode(output, type=_ExecCredential).status
        if issued.token or issued.client_certificate_data:
            return issued
    raise InputError(f"{name} printed no ExecCredential with a token or a certificate")
