"""Runs rendered pods as local processes, in place of a kubelet and a container runtime.

Three things are translated: a pod's network is a loopback address of its own, a Service's name is
the address of the pod that it selects, and a volume is a folder. All else is run as rendered.
"""

import math
import os
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx

from tests.deploy.chart import TIERS, expanded, selects
from tests.support.tiers.cluster import PATIENCE_S, eventually


class Kubelet:
    def __init__(self, release, folder, secrets, claims):
        """`secrets` and `claims` map names to folders. A Secret's has a file for each key."""
        self.release, self.secrets, self.claims = release, secrets, claims
        self._folder, self._pods = folder, []
        # The chart fixes the ports, so use a random subnet that no other test run has.
        subnet = "127.{}.{}".format(*random.SystemRandom().sample(range(1, 255), 2))
        self.addresses = {part: f"{subnet}.{n}" for n, part in enumerate((*TIERS, "batch"), 1)}

    def hosts(self):
        return {
            "{name}.{namespace}.svc".format_map(service["metadata"]): self.addresses[tier]
            for service in self.release.all("Service").values()
            for tier in TIERS
            if selects(service["spec"]["selector"], self.release.template(tier))
        }

    def start(self, part, release=None, **injected):
        spec = (release or self.release).template(part)["spec"]
        folder = Path(tempfile.mkdtemp(prefix=f"{part}-", dir=self._folder))
        self._pods.append(Pod(self, spec, self.addresses[part], folder, injected))
        return self._pods[-1]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for pod in self._pods:
            pod.process.kill()
            pod.process.wait()


class Pod:
    def __init__(self, kubelet, spec, address, folder, injected):
        [self.container] = spec["containers"]
        self.address, self.log = address, folder / "log"
        self._kubelet, self._folder = kubelet, folder
        volumes = {volume["name"]: self._volume(volume) for volume in spec["volumes"]}
        self.mounts = {m["mountPath"]: volumes[m["name"]] for m in self.container["volumeMounts"]}

        env = {"PATH": str(Path(sys.executable).parent), **injected}
        env["PYTHONPATH"] = os.environ.get("PYTHONPATH", "")
        assert spec["enableServiceLinks"] is False, "any Service's name could set a TANDEM_ flag"
        for variable in self.container["env"]:
            env[variable["name"]] = self._value(variable, env)
        words = (*self.container["command"], *self.container["args"])
        command = [self._argument(expanded(word, env)) for word in words]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                command, env=env, cwd=folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def url(self, scheme, port):
        [number] = (p["containerPort"] for p in self.container["ports"] if p["name"] == port)
        return f"{scheme.lower()}://{self.address}:{number}"

    def passes(self, probe):
        assert self.process.poll() is None, self.log.read_text()
        get = self.container[probe]["httpGet"]
        url = self.url(get["scheme"], get["port"]) + get["path"]
        try:  # A kubelet verifies no certificate, and sends no certificate or key.
            return httpx.get(url, verify=False, trust_env=False, timeout=PATIENCE_S).is_success
        except httpx.TransportError:
            return False

    def wait_for(self, probe):
        eventually(lambda: self.passes(probe))

    def _volume(self, volume):
        if claim := volume.get("persistentVolumeClaim"):
            return self._kubelet.claims[claim["claimName"]]
        folder = self._folder / volume["name"]
        folder.mkdir()
        if secret := volume.get("secret"):
            source = self._kubelet.secrets[secret["secretName"]]
            every = [{"key": file.name, "path": file.name} for file in source.iterdir()]
            for item in secret.get("items", every):
                shutil.copy(source / item["key"], folder / item["path"])
        return folder

    def _value(self, variable, env):
        match variable:
            case {"value": text}:
                return self._local(expanded(text, env))
            case {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}:
                return (self._kubelet.secrets[name] / key).read_text()
            case {"valueFrom": {"resourceFieldRef": {"resource": resource, "divisor": "1"}}}:
                kind, name = resource.split(".")
                cores = str(self.container["resources"][kind][name]).replace("m", "e-3")
                return str(math.ceil(float(cores)))
        raise NotImplementedError(variable)

    def _argument(self, word):
        flag, sign, value = word.partition("=") if word.startswith("--") else ("", "", word)
        return flag + sign + self._local(value)

    def _local(self, value):
        if value.startswith("/"):
            [mount] = (path for path in self.mounts if Path(value).is_relative_to(path))
            return str(self.mounts[mount] / Path(value).relative_to(mount))
        for host, address in self._kubelet.hosts().items():
            value = value.replace(host, address)
        return self.address if value == "0.0.0.0" else value
