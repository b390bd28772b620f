"""A real kube-apiserver on loopback, with RBAC and service-account tokens. It has no nodes or controllers."""

import contextlib
import itertools
import json
import secrets
import ssl
import subprocess
import time

import httpx
import trustme
import yaml

from testbed.outside.etcd import Etcd
from testbed.outside.programs import require
from testbed.outside.servers import start_server
from testbed.process import START_PATIENCE_S
from testbed.sockets import LOOPBACK, ReservedPort

PERMISSION_PATIENCE_S = 30


@contextlib.contextmanager
def running_cluster(directory):
    with Etcd(directory) as etcd, contextlib.closing(Cluster(directory, etcd)) as cluster:
        cluster.start()
        yield cluster


class Cluster:
    """An API server. Its methods block, for milliseconds with `api` and for 0.1 s with `kubectl`."""

    def __init__(self, directory, etcd):
        self._programs = {name: require(name) for name in ("kube-apiserver", "kubectl")}
        self._directory = directory
        self._etcd = etcd
        self._port = ReservedPort()
        self._popen = None
        self._numbers = itertools.count(1)
        self._admin_token = secrets.token_hex(16)
        self._authority = trustme.CA()
        self.address = self._port.address
        self.ca_file = directory / "ca.pem"
        self._authority.cert_pem.write_to_path(self.ca_file)
        self.api = httpx.Client(
            base_url=f"https://{self.address}",
            headers={"authorization": f"Bearer {self._admin_token}"},
            verify=ssl.create_default_context(cafile=self.ca_file),
            timeout=START_PATIENCE_S,
            trust_env=False,
        )
        """Calls as the administrator: `cluster.api.get("/api/v1/namespaces").json()`."""
        self._admin_kubeconfig = self.kubeconfig()

    def start(self):
        serving, key, tokens = (self._directory / name for name in ("serving.pem", "key.pem", "tokens.csv"))
        issued = self._authority.issue_cert(LOOPBACK, "localhost")
        issued.cert_chain_pems[0].write_to_path(serving)
        issued.private_key_pem.write_to_path(key)
        tokens.write_text(f"{self._admin_token},admin,admin,system:masters\n")
        flags = {
            "etcd-servers": self._etcd.url,
            "bind-address": LOOPBACK,
            "advertise-address": LOOPBACK,
            "endpoint-reconciler-type": "none",  # it would refuse to publish a loopback address
            "secure-port": self._port.number,
            "permit-address-sharing": "true",  # with the reservation
            "tls-cert-file": serving,
            "tls-private-key-file": key,
            "token-auth-file": tokens,
            "authorization-mode": "RBAC",
            "service-account-issuer": f"https://{self.address}",
            "service-account-key-file": key,
            "service-account-signing-key-file": key,
            "service-cluster-ip-range": "10.0.0.0/16",
            "watch-cache": "false",  # so that `compact` decides which versions are too old to watch from
            "enable-priority-and-fairness": "false",
            "profiling": "false",
        }
        log = self._directory / "kube-apiserver.log"
        self._popen = start_server(self._programs["kube-apiserver"], flags, log, self._is_ready)

    def close(self):
        if self._popen:
            self._popen.kill()
            self._popen.wait()
        self.api.close()
        self._port.close()

    def namespace(self, labels=None):
        """Creates a namespace, and returns its name."""
        name = f"test-{next(self._numbers)}"
        self.create("/api/v1/namespaces", {"metadata": {"name": name, "labels": labels or {}}})
        return name

    def create(self, path, document):
        answer = self.api.post(path, json=document)
        assert answer.is_success, answer.text
        return answer.json()

    def kubectl(self, *arguments, stdin=None, kubeconfig=None):
        """Runs a command that must succeed without a warning, and returns its output."""
        own = [
            f"--kubeconfig={kubeconfig or self._admin_kubeconfig}",
            f"--cache-dir={self._directory / 'kubectl'}",
            "--warnings-as-errors",
        ]
        command = [self._programs["kubectl"], *own, *map(str, arguments)]
        done = subprocess.run(command, input=stdin or "", capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def apply(self, namespace, *documents):
        self.kubectl("apply", "-n", namespace, "--validate=false", "-f", "-", stdin=yaml.dump_all(documents))

    def account(self, namespace, name, rules):
        """Makes a ServiceAccount with a Role of these rules, and returns once they are in force."""
        rbac, named = (
            f"/apis/rbac.authorization.k8s.io/v1/namespaces/{namespace}",
            {"metadata": {"name": name}},
        )
        self.create(f"/api/v1/namespaces/{namespace}/serviceaccounts", named)
        self.create(f"{rbac}/roles", named | {"rules": rules})
        subjects = [{"kind": "ServiceAccount", "name": name, "namespace": namespace}]
        binding = {"roleRef": {"kind": "Role", "name": name}, "subjects": subjects}
        self.create(f"{rbac}/rolebindings", named | binding)
        deadline = time.monotonic() + PERMISSION_PATIENCE_S
        while rules and not any(
            rule["resources"] == rules[0]["resources"] for rule in self.rules(namespace, name)
        ):
            assert time.monotonic() < deadline, "the Role did not come into force"
            time.sleep(0.02)

    def rules(self, namespace, account, *, within=None):
        """What a ServiceAccount may do with resources, in its own namespace or `within` another."""
        review = self.api.post(
            "/apis/authorization.k8s.io/v1/selfsubjectrulesreviews",
            json={"spec": {"namespace": within or namespace}},
            headers={"impersonate-user": f"system:serviceaccount:{namespace}:{account}"},
        )
        return review.raise_for_status().json()["status"]["resourceRules"]

    def token(self, namespace, account):
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token"
        return self.create(path, {"spec": {}})["status"]["token"]

    def kubeconfig(self, namespace="default", account=None, *, address=None):
        """A file for KUBECONFIG: the administrator's, or a ServiceAccount's. `address` may be a `Relay`'s."""
        server = {"server": f"https://{address or self.address}", "certificate-authority": str(self.ca_file)}
        user = {"token": self.token(namespace, account) if account else self._admin_token}
        context = {"cluster": "test", "user": "test", "namespace": namespace}
        document = {"apiVersion": "v1", "kind": "Config", "current-context": "test"}
        for kind, entry in {"cluster": server, "user": user, "context": context}.items():
            document[f"{kind}s"] = [{"name": "test", kind: entry}]
        file = self._directory / f"kubeconfig-{next(self._numbers)}"
        file.write_text(json.dumps(document))
        return file

    def compact(self):
        """Makes a new watch from any version seen so far get 410 Gone. A watch that is open goes on.

        To expire a client's watch, give it a kubeconfig with a relay's address. Then `drop` that with
        `and_refuse`, compact, and `resume`.
        """
        for _ in range(2):  # a watch starts just after the version that it names
            version = self.create("/api/v1/namespaces", {"metadata": {"generateName": "compacted-"}})
        self._etcd.call("kv/compaction", revision=version["metadata"]["resourceVersion"], physical=True)

    def _is_ready(self):
        try:
            return self.api.get("/readyz").is_success
        except httpx.TransportError:
            return False
