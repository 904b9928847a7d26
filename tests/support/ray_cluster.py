"""A Ray cluster of several nodes, in a process of its own and with no network but loopback."""

import contextlib
import ctypes
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from tests.support.server import is_gone
from tests.support.tools import ROOT, eventually, lacking, require

_CLONE_NEWNET = 0x40000000


@contextlib.contextmanager
def only_loopback():
    """`unshare -n` for this thread and all that it starts, since Ray probes other addresses."""
    if sys.platform != "linux" or not importlib.util.find_spec("ray"):
        lacking("this needs Linux and the ray extra")
    ip, libc = require("ip"), ctypes.CDLL(None, use_errno=True)
    with Path("/proc/thread-self/ns/net").open("rb") as former:
        if libc.unshare(_CLONE_NEWNET):
            lacking(f"cannot make a network namespace: {os.strerror(ctypes.get_errno())}")
        try:
            subprocess.run([ip, "link", "set", "lo", "up"], check=True)
            yield
        finally:
            assert libc.setns(former.fileno(), _CLONE_NEWNET) == 0


def ray_environment(folder):
    """For anything that starts Ray, which is refused unless `only_loopback` is in force."""
    assert [name for name, each in psutil.net_if_stats().items() if each.isup] == ["lo"]
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    own = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": folder, "HF_HUB_OFFLINE": "1"}
    return inherited | own


class RayCluster:
    """Each node has an address of its own, and its processes have its name in NODE."""

    def __init__(self, token=None):
        self._folder = tempfile.TemporaryDirectory()  # Ray's sockets need a short path
        self.environment = ray_environment(self._folder.name) | {"RAY_AUTH_MODE": "disabled"}
        if token:
            self.environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}
        self._process = subprocess.Popen(
            [sys.executable, "-m", "tests.support.ray_cluster"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=self.environment,
            cwd=ROOT,
            text=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        try:
            self._process.communicate(timeout=30)
        finally:
            self._process.kill()
            self._process.wait()
            self._folder.cleanup()

    def add(self, name, address, cpus, gpus=0, tpus=0):
        """The first is the head."""
        self.environment["RAY_ADDRESS"] = self._ask("add", name, address, cpus, gpus, tpus)

    def remove(self, name):
        """Kills the node, and returns when Ray has noticed."""
        self._ask("remove", name)

    def groups(self):
        """For each that has not been removed, its CPUs and GPUs by node."""
        return self._ask("groups")

    def actors(self):
        """How many are not dead."""
        return self._ask("actors")

    def processes(self):
        """All that live on its nodes."""
        every = psutil.Process(self._process.pid).children(recursive=True)
        return [process for process in every if not is_gone(process)]

    def _ask(self, *question):
        print(json.dumps(question), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())


def _serve():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    import ray.cluster_utils

    # With no token given, authentication would write one to the home folder.
    cluster = ray.cluster_utils.Cluster(enable_token_auth="RAY_AUTH_TOKEN" in os.environ)
    state, nodes, names = cluster.global_state, {}, {}

    def add(name, address, cpus, gpus, tpus):
        os.environ["NODE"] = name
        # A lost node is noticed in seconds, and no idle Python is started for each CPU.
        quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
        quick |= {"enable_worker_prestart": False, "prestart_worker_first_driver": False}
        head = {} if nodes else {"include_dashboard": False, "_system_config": quick}
        nodes[name] = cluster.add_node(
            node_ip_address=address,
            num_cpus=cpus,
            num_gpus=gpus,
            resources={"TPU": tpus} if tpus else {},
            object_store_memory=80 << 20,
            include_log_monitor=False,
            no_monitor=True,
            **head,
        )
        names[nodes[name].node_id] = name
        return cluster.address

    def remove(name):
        cluster.remove_node(node := nodes.pop(name), allow_graceful=False)
        eventually(lambda: not any(n["Alive"] for n in _listed(state, node.node_id)), 60)

    def groups():
        def parts(group):
            return {
                names.get(group["bundles_to_node_id"][n], ""): [b.get("CPU", 0), b.get("GPU", 0)]
                for n, b in group["bundles"].items()
            }

        return [parts(g) for g in state.placement_group_table().values() if g["state"] != "REMOVED"]

    def actors():
        return sum(actor["State"] != "DEAD" for actor in state.actor_table(None).values())

    actions = {action.__name__: action for action in (add, remove, groups, actors)}
    try:
        for action, *arguments in map(json.loads, sys.stdin):
            print(json.dumps(actions[action](*arguments)), file=answers, flush=True)
    finally:
        cluster.shutdown()


def _listed(state, node_id):
    return [node for node in state.node_table() if node["NodeID"] == node_id]


if __name__ == "__main__":
    _serve()
