"""Settings files. A library parses their syntax, and we make sense of what it gives."""

import os
import shlex
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

from fuzz.target import target
from gpuvigil.app.agent.web_config import load_web_config
from gpuvigil.config.healthcheck import read_settings
from gpuvigil.core.errors import InputError
from gpuvigil.formats.policy_file import read_policy
from gpuvigil.formats.selector import parse_selector
from gpuvigil.formats.target_groups import read_target_groups
from gpuvigil.formats.text import UnreadableError, decode
from gpuvigil.platforms.kubernetes.client.kubeconfig import load_kubeconfig

BCRYPT = "$2b$04$" + "a" * 21 + "e" + "b" * 31
# What YAML makes into other things than text.
TYPED = "[2026-12-25, !!bool no, !!binary YQ==, !!timestamp 2026-12-25, &a 0x1f, *a, 1:30]"


@contextmanager
def _saved(data):
    with tempfile.NamedTemporaryFile() as file:
        os.write(file.fileno(), data)
        yield Path(file.name)


@target(
    "current-context: a\ncontexts: [{name: a, context: {cluster: a, user: a}}]\n"
    'clusters:\n- name: a\n  cluster: {server: "[::1]:1", certificate-authority: "c\\x61.crt"}\n'
    "users:\n- name: a\n  user:\n    tokenFile: t\n    exec: {apiVersion: v1, command: ./a}\n"
    f"extensions: {TYPED}\n"
)
def kubeconfig(data):
    """The address holds no credentials, since it is shown."""
    with suppress(InputError), _saved(data) as path:
        config = load_kubeconfig(path, None, {})
        assert config.server.server.lower().startswith(("http://", "https://"))
        assert "@" not in config.server.server
        assert "\0" not in f"{config.server.certificate_authority}{config.user.token_file}"
        return config


@target(
    f"basic_auth_users: {{a: {BCRYPT}}}\n"
    f'http_server_config:\n  http2: {TYPED}\n  headers: {{X-Frame-Options: "den\\x79"}}\n',
    "# tls_server_config: {cert_file: c, key_file: k, client_ca_file: a, min_version: TLS13}\n"
    "# tls_server_config: {cert_file: c, key_file: k, client_auth_type: NoClientCert}\n",
)
def web_config(data):
    """No header can end the head of a response early."""
    if b"/" in data:  # It would open any file that it is told of.
        return None
    with suppress(InputError), _saved(data) as path:
        auth, _ = load_web_config(path)
        assert not {"\r", "\n"} & set("".join((*auth.headers, *auth.headers.values())))
        return auth


@target(
    'version = 1\ndrain = true\nmax_quarantine_percent = 2.5\nhold = "5m"\ndeadline = "9s"\n'
    'fatal_xids = [63, 94]\nharmless_xids = [1]\nstate_dir = "/v\\u0061r"\n# a = 2026-12-25\n'
)
def healthcheck_settings(data):
    """Slurm's limit of a minute is kept, and every path can be opened."""
    with suppress(InputError), _saved(data) as path:
        settings = read_settings(path)
        assert 0 < settings.deadline <= 30
        assert 0 < settings.max_quarantine_percent <= 100
        assert settings.state_dir.is_absolute()
        assert "\0" not in str(settings.state_dir)
        return settings


@target(
    "version: 1\nxids: {fatal: [13], harmless: [63]}\nbudgets: &b {quarantine: 2.5%}\npools:\n"
    "- {name: a, match: {labels: {a: no}, partition: p, nodes: 'g[01-04],h'}, budgets: {<<: *b}}\n"
)
def policy_file(data):
    """No XID is both fatal and harmless, and each budget allows a node."""
    with suppress(UnreadableError):
        policy = read_policy(decode(data))
        assert not set(policy.xids.fatal) & set(policy.xids.harmless)
        limits = (entry.pool.quarantine for entry in policy.pools)
        assert all(limit.of(10) >= 1 for limit in limits if limit)
        return policy


@target(
    '[{"targets": ["a:1"], "labels": {"node": "a", "gpuvigil_expect_gpus": 8}}]',
    "- targets: [a, '[::1]:2']\n  labels: {__metrics_path__: /m, __scheme__: https}\n",
    '{"_meta": {"hostvars": {"a": {"ansible_host": "h", "gpuvigil_port": 1}}}, '
    '"all": {"children": ["g"]}, "g": {"hosts": ["a"]}}',
)
def target_groups(data):
    """A name is safe as one word of a remote shell's command."""
    with suppress(UnreadableError):
        entries = read_target_groups(decode(data))
        assert all(shlex.quote(it.name) == it.name for it in entries or () if it.name)
        return entries


@target("pool=a,tier!=b,zone in (x, y),nvidia.com/gpu,!spot,a notin (b)")
def selector(data):
    """No selector is empty, since that would select every node."""
    with suppress(InputError):
        requirements = parse_selector(data.decode(errors="replace"))
        assert requirements
        return requirements
