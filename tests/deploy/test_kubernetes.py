from contextlib import ExitStack

import kubernetes_validate
import pytest

from tests.deploy import image
from tests.deploy.kubelet import Client, Cluster, Manifest
from tests.support.hosts import hosts
from tests.support.tools import PROSE, ROOT, eventually

FILES = sorted(path.name for path in (ROOT / "deploy/kubernetes").iterdir())
LONG = {"prompt": PROSE, "max_tokens": 3000, "ignore_eos": True, "seed": 1}


@pytest.mark.parametrize("version", ["1.30", "1.37"])
@pytest.mark.parametrize("name", FILES)
def test_manifests_fit_the_schemas(name, version):
    for each in Manifest(name).objects:
        assert kubernetes_validate.validate(each, version, strict=True) == version


def test_the_schemas_would_notice_a_misspelt_field():
    frontend = Manifest("single.yaml").of("Deployment")["baton"]
    frontend["spec"]["template"]["spec"]["containers"][0]["readynessProbe"] = {}
    with pytest.raises(kubernetes_validate.ValidationError, match="readynessProbe"):
        kubernetes_validate.validate(frontend, "1.37", strict=True)


@pytest.mark.parametrize("name", FILES)
def test_pods_fit_the_image_and_have_time_to_drain(name):
    manifest = Manifest(name)
    drain = float(manifest.of("ConfigMap")["baton"]["data"]["BATON_SHUTDOWN_TIMEOUT"])
    for frontend in manifest.of("Deployment").values():
        template = frontend["spec"]["template"]
        assert frontend["spec"]["selector"]["matchLabels"] == template["metadata"]["labels"]
        pod = template["spec"]
        [container] = pod["containers"]
        hook = container.get("lifecycle")
        pause = float(hook["preStop"]["exec"]["command"][1]) if hook else 0
        assert pod["terminationGracePeriodSeconds"] >= pause + drain + 5
        assert image.instructions("USER") == [str(pod["securityContext"]["fsGroup"])]
        mounts = {mount["name"]: mount["mountPath"] for mount in container["volumeMounts"]}
        assert {mounts[v["name"]] for v in pod["volumes"]} >= set(image.instructions("VOLUME"))


def stream_through(cluster, client, interruption):
    """The text and the first chunk of an answer that is interrupted after its first tokens."""
    with cluster.saboteur.held_answer(client, LONG) as (first, rest, release):
        interruption()
        release()
        chunks = [first, *rest]
    assert chunks[-1]["choices"][0]["finish_reason"] == "length"
    return "".join(chunk["choices"][0]["text"] for chunk in chunks), chunks[0]


def stream_through_the_end_of(cluster, frontend):
    def terminate():
        frontend.process.terminate()
        eventually(lambda: not frontend.passes("readinessProbe"))
        assert frontend.passes("livenessProbe")  # so the answer is still being written

    text, _ = stream_through(cluster, Client(frontend), terminate)
    frontend.wait_for_exit()
    return text


@pytest.mark.slow
def test_one_pod_serves_and_finishes_its_answers_when_terminated(tiny, tmp_path):
    cluster = Cluster(Manifest("single.yaml"), tiny, tmp_path)
    with hosts(2) as (node, host), node.entered(), cluster.start("baton", host) as pod:
        pod.wait_for("startupProbe")
        pod.wait_for("readinessProbe")
        assert cluster.publish(pod) == {"baton"}
        assert pod.succeeds(image.command("HEALTHCHECK"))
        client = Client(pod)
        client.refusal("/cluster", None, 401, headers={})
        assert {worker["role"] for worker in client.workers()} == {"prefill", "decode"}
        expected = client.complete(**LONG)["choices"][0]["text"]
        pod.run_stop_hook()
        assert stream_through_the_end_of(cluster, pod) == expected


@pytest.mark.slow
def test_pools_join_a_frontend_and_any_pod_can_be_replaced_in_mid_answer(tiny, tmp_path):
    cluster = Cluster(Manifest("split.yaml"), tiny, tmp_path)
    with ExitStack() as stack:
        node, *others = stack.enter_context(hosts(5))
        stack.enter_context(node.entered())

        def start(frontend, place):
            return stack.enter_context(cluster.start(frontend, others[place]))

        address, prefill = start("baton-frontend", 0), start("baton-prefill", 1)
        address.wait_for("startupProbe")
        assert not prefill.passes("startupProbe")
        assert cluster.publish(address) == {"baton-join"}
        prefill.wait_for("startupProbe")
        assert address.passes("livenessProbe")
        assert not address.passes("readinessProbe")
        assert not address.succeeds(image.command("HEALTHCHECK"))

        decode = start("baton-decode", 2)
        address.wait_for("readinessProbe")
        assert cluster.publish(address) == {"baton", "baton-join"}
        client = Client(address)
        expected = client.complete(**LONG)["choices"][0]["text"]

        # A rolling update: the old pod goes once the new one has passed its probe.
        decodes = {pod.name: pod for pod in (decode, start("baton-decode", 3))}
        for pod in decodes.values():
            pod.wait_for("startupProbe")
        client.wait_idle()
        ended = []

        def terminate_the_writer():
            [busy] = eventually(
                lambda: [w for w in client.workers() if w["running"] and w["role"] == "decode"]
            )
            decodes[busy["host"]].process.terminate()
            eventually(lambda: busy["id"] not in {w["id"] for w in client.workers()})
            ended.append(busy)

        text, first = stream_through(cluster, client, terminate_the_writer)
        assert text == expected
        *_, left, taken = client.legs(first)
        assert left["worker"] == ended[0]["id"] != taken["worker"]
        assert taken["fetched_tokens"] > 0  # it was drained, and not lost
        decodes[ended[0]["host"]].wait_for_exit()

        assert stream_through_the_end_of(cluster, address) == expected
        cluster.names.write_text("127.0.0.1 localhost\n")
        successor = start("baton-frontend", 0)
        successor.wait_for("startupProbe")
        cluster.publish(successor)
        successor.wait_for("readinessProbe")
        reply = Client(successor).complete(PROSE, max_tokens=1)
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
