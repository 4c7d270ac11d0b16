"""A real etcd, kube-apiserver and controller manager on loopback. There is no node."""

import secrets
import ssl
import subprocess
from contextlib import ExitStack, contextmanager, suppress

import httpx
import yaml
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.support.tiers.cluster import PATIENCE_S, eventually
from tests.support.tiers.ports import free_ports
from tests.support.tools import program

_CONTROLLERS = "deployment,replicaset,job,disruption,serviceaccount,garbagecollector"
_MERGE = {"Content-Type": "application/merge-patch+json"}


class ControlPlane:
    def __init__(self, http, kubeconfig):
        self.http, self.kubeconfig = http, kubeconfig

    def create(self, manifest, **options):
        """Creates an object with strict validation, so an unknown field is an error."""
        version, kind = manifest["apiVersion"], manifest["kind"]
        group = f"/apis/{version}" if "/" in version else f"/api/{version}"
        resources = self.http.get(group).json()["resources"]
        resource = next(each for each in resources if each["kind"] == kind)
        scope = f"/namespaces/{manifest['metadata']['namespace']}" if resource["namespaced"] else ""
        options["fieldValidation"] = "Strict"
        return self.http.post(f"{group}{scope}/{resource['name']}", json=manifest, params=options)

    def namespace(self):
        """Creates a namespace with the restricted level of Pod Security."""
        name = f"test-{secrets.token_hex(4)}"
        labels = {
            f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")
        }
        metadata = {"name": name, "labels": labels}
        self.create(
            {"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}
        ).raise_for_status()
        eventually(lambda: self.items("api/v1", name, "serviceaccounts"))
        return name

    def items(self, group, namespace, plural, part=None):
        chosen = {"labelSelector": f"app.kubernetes.io/component={part}"} if part else {}
        listed = self.http.get(f"/{group}/namespaces/{namespace}/{plural}", params=chosen)
        return listed.raise_for_status().json()["items"]

    def report(self, pod, **status):
        """Sets a pod's status, as its kubelet would."""
        path = "/api/v1/namespaces/{namespace}/pods/{name}/status".format_map(pod["metadata"])
        self.http.patch(path, json={"status": status}, headers=_MERGE).raise_for_status()


@contextmanager
def running(folder):
    etcd, apiserver, manager = map(program, ["etcd", "kube-apiserver", "kube-controller-manager"])
    store, peers, port = free_ports(3)
    url, token = f"https://127.0.0.1:{port}", secrets.token_hex()
    authority, kubeconfig, key = (
        folder / n for n in ("apiserver.crt", "kubeconfig", "signing.key")
    )
    (folder / "tokens.csv").write_text(f"{token},tester,1,system:masters\n")
    _write_key(key)
    _write_kubeconfig(kubeconfig, url, authority, token)

    with ExitStack() as stack:

        def start(name, *command):
            log = stack.enter_context((folder / f"{name}.log").open("w"))
            process = stack.enter_context(subprocess.Popen(command, env={}, stdout=log, stderr=log))
            stack.callback(process.kill)
            return process

        start(
            "etcd",
            etcd,
            f"--data-dir={folder / 'etcd'}",
            f"--listen-client-urls=http://127.0.0.1:{store}",
            f"--advertise-client-urls=http://127.0.0.1:{store}",
            f"--listen-peer-urls=http://127.0.0.1:{peers}",
            f"--initial-advertise-peer-urls=http://127.0.0.1:{peers}",
            f"--initial-cluster=default=http://127.0.0.1:{peers}",
        )
        server = start(
            "apiserver",
            apiserver,
            f"--etcd-servers=http://127.0.0.1:{store}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={port}",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=10.0.0.0/24",
            f"--cert-dir={folder}",
            f"--token-auth-file={folder / 'tokens.csv'}",
            f"--service-account-issuer={url}",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
        )

        def connected():
            assert server.poll() is None, (folder / "apiserver.log").read_text()
            with suppress(OSError, httpx.TransportError):
                trust = ssl.create_default_context(cafile=authority)
                trust.verify_flags &= ~ssl.VERIFY_X509_STRICT
                how = {"verify": trust, "trust_env": False, "timeout": PATIENCE_S}
                how["headers"] = {"Authorization": f"Bearer {token}"}
                return httpx.get(f"{url}/readyz", **how).is_success and how

        http = stack.enter_context(httpx.Client(base_url=url, **eventually(connected)))
        plane = ControlPlane(http, kubeconfig)
        _define_monitoring_kinds(plane)
        start(
            "controllers",
            manager,
            f"--kubeconfig={kubeconfig}",
            f"--controllers={_CONTROLLERS}",
            "--secure-port=0",
            "--leader-elect=false",
            f"--flex-volume-plugin-dir={folder}",
        )
        yield plane


def _write_key(file):
    form = serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL
    key = ec.generate_private_key(ec.SECP256R1())
    file.write_bytes(key.private_bytes(*form, serialization.NoEncryption()))


def _write_kubeconfig(file, url, authority, token):
    cluster = {"server": url, "certificate-authority": str(authority)}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    file.touch(0o600)
    file.write_text(yaml.dump(config))


def _define_monitoring_kinds(plane):
    """Defines the Prometheus operator's CRDs, with only the fields that a chart like this uses."""

    def fields(*texts, **others):
        return {"type": "object", "properties": dict.fromkeys(texts, text) | others}

    def many(item):
        return {"type": "array", "items": item}

    text = {"type": "string"}
    labels = {"type": "object", "additionalProperties": text}
    tls = fields("serverName", ca=fields(secret=fields("name", "key")))
    endpoint = fields("port", "path", "interval", "scheme", tlsConfig=tls)
    rule = fields(
        "alert", "record", "expr", "for", "keep_firing_for", labels=labels, annotations=labels
    )
    specs = {
        "ServiceMonitor": fields(selector=fields(matchLabels=labels), endpoints=many(endpoint)),
        "PrometheusRule": fields(groups=many(fields("name", "interval", rules=many(rule)))),
    }
    group = "monitoring.coreos.com"
    for kind, spec in specs.items():
        plural, schema = f"{kind.lower()}s", {"openAPIV3Schema": fields(spec=spec)}
        definition = {
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": f"{plural}.{group}"},
            "spec": {
                "group": group,
                "scope": "Namespaced",
                "names": {"kind": kind, "plural": plural},
                "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
            },
        }
        plane.create(definition).raise_for_status()
    eventually(lambda: all(kind in plane.http.get(f"/apis/{group}/v1").text for kind in specs))
