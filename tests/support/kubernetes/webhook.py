"""`gpuvigil webhook` as a process, and the chart's configuration for it."""

import base64
import json
import re
import ssl
import subprocess
from contextlib import closing
from functools import cache
from http.client import HTTPSConnection

import trustme

from gpuvigil.core.model import injection
from tests.support.command import GPUVIGIL
from tests.support.kubernetes.chart import IMAGE, rendered, switched_on
from tests.support.kubernetes.manifests import NAMESPACE
from tests.support.waiting import eventually


class Webhook:
    def __init__(self, folder, *args, prefix=()):
        self.ca, self._log = trustme.CA(), folder / "webhook.log"
        self.cert_file, self.key_file = folder / "tls.crt", folder / "tls.key"
        self.certify(self.ca)
        files = (f"--tls-cert-file={self.cert_file}", f"--tls-key-file={self.key_file}")
        command = [GPUVIGIL, "webhook", "--listen=127.0.0.1:0", f"--image={IMAGE}", *files, *args]
        with self._log.open("w") as log:
            self.process = subprocess.Popen([*prefix, *command], stderr=log)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        assert "Traceback" not in self.log, self.log

    @property
    def log(self):
        return self._log.read_text()

    @property
    def port(self):
        return int(eventually(lambda: re.search(r"serving on port (\d+)", self.log))[1])

    def certify(self, ca):
        issued = ca.issue_cert("127.0.0.1")
        issued.cert_chain_pems[0].write_to_path(self.cert_file)
        issued.private_key_pem.write_to_path(self.key_file)

    def request(self, body, method="POST", path="/mutate", ca=None):
        tls = ssl.create_default_context()
        (ca or self.ca).configure_trust(tls)
        with closing(HTTPSConnection("127.0.0.1", self.port, context=tls)) as connection:
            connection.request(method, path, body)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def configuration(self):
        """The chart's, with our URL in place of its Service."""
        configuration = json.loads(_charts_configuration())
        bundle = base64.b64encode(self.ca.cert_pem.bytes()).decode()
        for hook in configuration["webhooks"]:
            url = f"https://127.0.0.1:{self.port}{hook['clientConfig']['service']['path']}"
            hook["clientConfig"] = {"url": url, "caBundle": bundle}
            # On a busy machine, a timeout of five seconds could let a pod start unchanged.
            hook["timeoutSeconds"] = 30
        return configuration


@cache
def _charts_configuration():
    # With cert-manager, Helm spends no time on a key.
    webhook = {"operatorNamespace": NAMESPACE, "certManager": {"enabled": True}}
    objects = rendered(switched_on("webhook", webhook=webhook))
    return json.dumps(objects["MutatingWebhookConfiguration", injection.WEBHOOK_CONFIGURATION])
