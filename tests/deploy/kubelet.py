"""Runs a manifest's containers as processes, each in a network namespace with a name of its own.

It stands in for the kubelet, for DNS and for the Secret. Users, volumes and limits are not applied.
"""

import contextlib
import http.client
import itertools
import re
import signal
import subprocess
import sys
from pathlib import Path

import yaml

from tests.deploy import image
from tests.support.faults import Saboteur
from tests.support.server import Process, Server
from tests.support.tools import ROOT, eventually, require

# The keys are those that the manual has the user make.
SECRET = {
    key: f"the-secret-value-of-{key}"
    for key in re.findall(r"--from-literal=([\w-]+)=", (ROOT / "docs/deploying.md").read_text())
}
_ENTER = 'echo "$HOSTNAME" >/proc/sys/kernel/hostname && mount --bind "$0" /etc/hosts && exec "$@"'


class Manifest:
    def __init__(self, name):
        self.objects = list(yaml.safe_load_all((ROOT / f"deploy/kubernetes/{name}").read_text()))

    def of(self, kind):
        return {each["metadata"]["name"]: each for each in self.objects if each["kind"] == kind}


class Cluster:
    def __init__(self, manifest, model, folder):
        self.manifest, self.folder = manifest, folder
        manifest.of("ConfigMap")["baton"]["data"]["BATON_MODEL"] = str(model)
        self.names = folder / "hosts"
        self.names.write_text("127.0.0.1 localhost\n")
        self.saboteur = Saboteur(folder)
        self._numbers = itertools.count()

    def start(self, frontend, host):
        template = self.manifest.of("Deployment")[frontend]["spec"]["template"]
        return Pod(self, f"{frontend}-{next(self._numbers)}", template, host)

    def publish(self, pod):
        """Gives the pod's address to the Services that would have it now, and names them."""
        is_ready = pod.passes("readinessProbe")
        names = {
            name
            for name, service in self.manifest.of("Service").items()
            if service["spec"]["selector"].items() <= pod.labels.items()
            and (is_ready or service["spec"].get("publishNotReadyAddresses"))
            # There is no proxy here to change a port.
            and all(p["port"] == pod.ports[p["targetPort"]] for p in service["spec"]["ports"])
        }
        with self.names.open("a") as file:
            file.writelines(f"{pod.host.address} {name}\n" for name in names)
        return names


class Pod(Process):
    def __init__(self, cluster, name, template, host):
        self.name, self.host, self._cluster = name, host, cluster
        self.labels, self._spec = template["metadata"]["labels"], template["spec"]
        [self._container] = self._spec["containers"]
        self.ports = {p["name"]: p["containerPort"] for p in self._container.get("ports", [])}
        (volume := cluster.folder / name).mkdir()
        self._options = {"env": self._environment(volume), "cwd": volume}
        require("tini")
        apart = [*host.command, require("unshare"), "--uts", "--mount", "sh", "-c", _ENTER]
        command = [*image.command("ENTRYPOINT"), *self._container["args"]]
        super().__init__([*apart, cluster.names, *command], **self._options)
        eventually(lambda: Path(f"/proc/{self.process.pid}/comm").read_text() == "tini\n")

    def __exit__(self, kind, *more):
        if kind:  # tini cannot pass SIGKILL on
            self.process.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(20)
        super().__exit__(kind, *more)

    def _environment(self, volume):
        env = image.environment(Path(sys.executable).parent, volume) | self._cluster.saboteur.env
        env |= {"HOSTNAME": self.name, "TINI_SUBREAPER": "1"}  # it is not process 1 here
        if self._spec.get("enableServiceLinks", True):
            for name in self._cluster.manifest.of("Service"):
                env[f"{name.upper().replace('-', '_')}_PORT"] = f"tcp://{self.host.address}:8000"
        for source in self._container["envFrom"]:
            env |= self._cluster.manifest.of("ConfigMap")[source["configMapRef"]["name"]]["data"]
        for variable in self._container["env"]:
            match variable["valueFrom"]:
                case {"fieldRef": {"fieldPath": "status.podIP"}}:
                    env[variable["name"]] = self.host.address
                case {"secretKeyRef": {"name": "baton", "key": key}} if key in SECRET:
                    env[variable["name"]] = SECRET[key]
                case source:
                    assert source["secretKeyRef"]["optional"]
        return env

    def succeeds(self, command):
        enter = [require("nsenter"), f"-t{self.process.pid}", "--net", "--mount", "--uts"]
        return not subprocess.run([*enter, *command], timeout=60, **self._options).returncode

    def passes(self, probe):
        assert self.process.poll() is None, self.log
        if "exec" in (action := self._container[probe]):
            return self.succeeds(action["exec"]["command"])
        get = action["httpGet"]
        connection = http.client.HTTPConnection(self.host.address, self.ports[get["port"]], 30)
        with contextlib.closing(connection), contextlib.suppress(ConnectionError):
            connection.request("GET", get["path"])
            return connection.getresponse().status < 400
        return False

    def wait_for(self, probe):
        eventually(lambda: self.passes(probe), 120)

    def run_stop_hook(self):
        assert self.succeeds(self._container["lifecycle"]["preStop"]["exec"]["command"])

    def wait_for_exit(self):
        assert self.process.wait(self._spec["terminationGracePeriodSeconds"]) == 0


class Client(Server):
    """Calls a pod as if through the Service named baton."""

    def __init__(self, pod):
        self.url, self.key = f"http://{pod.host.address}:{pod.ports['http']}", SECRET["api-key"]

    @property
    def headers(self):
        return super().headers | {"Host": "baton.default.svc.cluster.local:8000"}
