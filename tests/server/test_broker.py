"""Frontends and workers that meet through a real nats-server."""

import asyncio
import json
import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import msgspec
import pytest

from baton.cluster.nats.directory import RECORD_SECONDS, Directory
from baton.cluster.nats.records import Claim, Seal, WorkerRecord
from baton.controller.nats.events import BrokerEvents
from baton.protocol.cache_events import Removed, Stored
from baton.protocol.joining import FrontendAddress
from baton.protocol.messages import CacheEvents
from baton.protocol.sequence import LegId
from baton.protocol.workers import Endpoint
from tests.support.broker import NatsServer, Spy, certificate
from tests.support.models import write_model
from tests.support.server import BATON, Joiner, Process, Server, events
from tests.support.tools import PROSE, eventually

pytestmark = pytest.mark.slow

SECRET = "0123456789abcdef"
# Some of these tests stop a worker for a while, and it should not be given up for that.
COMMON = ["--cluster-token", SECRET, "--kv-tokens", 16384, "--worker-timeout", 60]
ASK = {"prompt": PROSE[:600], "max_tokens": 20, "seed": 1, "logprobs": 0}
LONG = ASK | {"max_tokens": 1500, "ignore_eos": True}
STREAM = LONG | {"stream": True}


def text(reply):
    return reply["choices"][0]["text"]


def rest(stream):
    return "".join(map(text, stream))


@pytest.fixture(scope="module")
def expected(tiny):
    with Server(tiny, *COMMON) as alone:
        return text(alone.complete(**ASK)), text(alone.complete(**LONG))


class Cluster(ExitStack):
    def __init__(self, model, broker):
        super().__init__()
        self.model, self.broker = model, broker

    def frontend(self, *flags, model=None):
        flags = ["--cluster", self.broker.url, "--workers", 0, "--split", "always", *COMMON, *flags]
        return self.enter_context(Server(model or self.model, *flags))

    def owner(self, *flags, url=None):
        return self.enter_context(Joiner(self.model, url or self.broker.url, *COMMON, *flags))

    def spy(self):
        return self.enter_context(Spy(self.broker))


@pytest.fixture
def cluster(tiny):
    with NatsServer() as broker, Cluster(tiny, broker) as cluster:
        yield cluster


def with_role(server, role):
    return [worker for worker in server.workers() if worker["role"] == role]


def send(workers, number):
    for worker in workers:
        os.kill(worker["pid"], number)


@pytest.mark.slow
def test_two_frontends_share_workers_and_one_may_be_killed(cluster, expected):
    spy = cluster.spy()
    batches = spy.listen("baton.default.kv.*")
    cluster.owner("--prefill", 1, "--decode", 1)
    first, second = cluster.frontend(), cluster.frontend()
    workers = first.wait_for(2)
    assert {w["pid"] for w in second.wait_for(2)} == {w["pid"] for w in workers}
    eventually(lambda: len(spy.records("workers")) == 2)
    assert {r["id"] for r in spy.records("workers")} == {w["id"] for w in workers}
    assert all(record["endpoint"]["address"] for record in spy.records("workers"))

    reply = first.complete(**ASK)
    assert text(reply) == expected[0]
    assert first.legs(reply)[1]["fetched_tokens"] == reply["usage"]["prompt_tokens"]

    prefill = with_role(first, "prefill")

    def stored():
        subject = f"baton.default.kv.{prefill[0]['id']}"
        told = [msgspec.msgpack.decode(m.data)[1] for m in batches if m.subject == subject]
        return [event for batch in told for event in batch if event["type"] == "BlockStored"]

    pages = reply["usage"]["prompt_tokens"] // 32
    eventually(lambda: sum(len(event["block_hashes"]) for event in stored()) == pages)
    assert not any(event["token_ids"] for event in stored())

    # One dies with a stream under way, and with a reservation whose prefill has yet to run.
    with (
        first.open("/v1/completions", STREAM | {"max_tokens": 4000}) as doomed,
        second.open("/v1/completions", STREAM) as response,
        ThreadPoolExecutor() as pool,
    ):
        next(events(doomed))
        head = next(stream := events(response))
        send(prefill, signal.SIGSTOP)
        pool.submit(first.complete, PROSE[100:])
        eventually(lambda: with_role(second, "decode")[0]["waiting"])
        first.process.kill()
        send(prefill, signal.SIGCONT)
        eventually(lambda: with_role(second, "prefill")[0]["leases"])
        assert text(head) + rest(stream) == expected[1]
    assert [leg["stage"] for leg in second.legs(head)] == ["prefill", "decode"]
    second.wait_idle(30)
    eventually(lambda: len(spy.records("frontends")) == 1)
    keys = [key for event in stored() for key in event["block_hashes"]]
    assert len(keys) == len(set(keys))


def test_a_new_frontend_rebuilds_its_index_and_sees_the_others_changes(cluster, expected):
    first = cluster.frontend("--decode", 1)
    cluster.owner("--decode", 2)
    first.wait_for(3)
    prompts = [PROSE[start:] for start in (0, 50, 100)]
    homes = [first.legs(r)[0]["worker"] for r in [first.complete(p) for p in prompts]]
    assert len(set(homes)) > 1
    second = cluster.frontend()
    second.wait_for(3)
    second.workers()  # whose answers follow those about the caches
    for prompt, home in reversed(list(zip(prompts, homes, strict=True))):
        reply = second.complete(prompt)
        assert second.legs(reply)[0]["worker"] == home
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] >= 64

    second.call(f"/cluster/workers/{homes[0]}/role", {"role": "prefill"})
    eventually(lambda: [w["id"] for w in with_role(first, "prefill")] == homes[:1])
    with first.open("/v1/completions", STREAM) as response:
        stream = events(response)
        chunks = [next(stream) for _ in range(3)]
        drained = first.legs(chunks[0])[-1]["worker"]
        second.call(f"/cluster/workers/{drained}/drain", b"")
        assert rest([*chunks, *stream]) == expected[1]
    for server in (first, second):
        assert drained not in [worker["id"] for worker in server.wait_for(2)]


def test_namespaces_and_tokens_keep_clusters_apart(cluster, smol, tmp_path):
    owner = cluster.owner("--namespace", "a")
    ours = cluster.frontend("--namespace", "a")
    others = cluster.frontend("--namespace", "b", "--workers", 1)
    [worker], [other] = ours.wait_for(1), others.wait_for(1)
    assert worker["pid"] != other["pid"]

    wrong = ["--namespace", "a", "--cluster-token", "x" * 16]
    stranger = cluster.owner(*wrong)
    assert stranger.process.wait(60) == 1
    assert "another cluster token" in stranger.log
    # A frontend that is wrong gets no workers, and takes none from the rest.
    intruder = cluster.frontend(*wrong)
    eventually(lambda: all("another cluster token" in p.log for p in (intruder, owner, ours)))
    retrained = write_model(tmp_path, tokenizer=smol, vocab_size=49200, seed=1)
    mistaken = cluster.frontend("--namespace", "a", model=retrained)
    eventually(lambda: "checkpoint's weights" in owner.log)
    assert ours.legs(ours.complete(**ASK))[0]["worker"] == worker["id"]
    assert [len(server.workers()) for server in (ours, others, intruder, mistaken)] == [1, 1, 0, 0]
    assert owner.process.poll() is None


@pytest.mark.slow
def test_the_broker_may_come_late_restart_empty_or_be_away(tiny, expected):
    def announced():
        with Spy(broker) as spy:
            return len(spy.records("workers")), len(spy.records("frontends"))

    def is_queued():
        reply = server.complete(**ASK)
        assert text(reply) == expected[0]
        return "pulled from the prefill queue" in server.legs(reply)[0]["reason"]

    with NatsServer(started=False) as broker, Cluster(tiny, broker) as cluster:
        owner = cluster.owner("--prefill", 1, "--decode", 1)
        server = cluster.frontend("--prefill-queue")
        eventually(lambda: all("waiting for the broker" in p.log for p in (owner, server)))
        broker.start()
        workers = server.wait_for(2)
        eventually(is_queued)

        with server.open("/v1/completions", STREAM) as response:
            head = next(stream := events(response))
            broker.stop()
            assert text(head) + rest(stream) == expected[1]
        assert not is_queued()
        broker.start()
        eventually(lambda: announced() == (2, 1))
        eventually(is_queued)

        # Frozen, it closes no connection. The stream is held up so that it spans the outage.
        with server.open("/v1/completions", STREAM) as response:
            head = next(stream := events(response))
            send(decode := with_role(server, "decode"), signal.SIGSTOP)
            broker.process.send_signal(signal.SIGSTOP)
            frozen = time.monotonic()
            eventually(lambda: time.monotonic() > frozen + RECORD_SECONDS + 1)
            send(decode, signal.SIGCONT)
            assert not is_queued()
            assert text(head) + rest(stream) == expected[1]
        assert len(server.legs(head)) == 2
        broker.process.send_signal(signal.SIGCONT)
        eventually(is_queued)
        assert announced() == (2, 1)
        assert {w["pid"] for w in cluster.frontend().wait_for(2)} == {w["pid"] for w in workers}


def test_idle_workers_pull_the_prefills_of_two_frontends_and_a_puller_may_die(cluster, expected):
    spy = cluster.spy()
    tickets, claims = spy.listen("baton.default.prefill"), spy.listen("baton.default.claims.*")
    cluster.owner("--prefill", 2)
    first = cluster.frontend("--prefill-queue", "--decode", 1)
    second = cluster.frontend("--prefill-queue", "--worker-timeout", 5)
    for server in (first, second):
        server.wait_for(3)
        eventually(lambda: "pulled" in server.legs(server.complete("a"))[0]["reason"])  # noqa: B023

    def claimed(by):
        opened = [Seal(SECRET, "default").open("claim", each.data, Claim) for each in claims]
        return [claim.ticket for claim in opened if by(claim.worker)]

    def ask(server):
        reply = server.complete(**ASK)
        assert text(reply) == expected[0]
        legs = server.legs(reply)
        assert "pulled from the prefill queue" in legs[-2]["reason"]
        return [leg["worker"] for leg in legs]

    with ThreadPoolExecutor(8) as pool:
        assert len({stays[0] for stays in pool.map(ask, [first, second] * 4)}) == 2
        assert max(len(ticket.data) for ticket in tickets) < 200
        doomed = with_role(first, "prefill")[0]
        send([doomed], signal.SIGSTOP)
        claims.clear()
        asked = pool.map(ask, [second] * 4)
        lost = eventually(lambda: claimed(lambda worker: worker == doomed["id"]))[0]
        send([doomed], signal.SIGKILL)
        assert not any(stays[-2] == doomed["id"] for stays in list(asked))
        again = claimed(lambda worker: worker != doomed["id"])
        assert any(each.sequence == lost.sequence and each.epoch > lost.epoch for each in again)


def test_a_ticket_is_granted_once_refused_if_cancelled_and_published_again(cluster, expected):
    """The prefill worker joins over HTTP, and the test pulls in its owner's place."""
    server, spy, seal = cluster.frontend("--prefill-queue"), cluster.spy(), Seal(SECRET, "default")
    cluster.owner("--prefill", 1, "--decode", 1, url=server.url)
    server.wait_for(2)
    name = with_role(server, "prefill")[0]["id"]
    assert "queue" not in server.legs(server.complete(**ASK))[0]["reason"]

    record = WorkerRecord(name, "prefill", "here", Endpoint("tcp", "", "mock"))
    directory = Directory(seal, lambda: [record], lambda: None)
    spy.run(directory.open(spy.client, workers=False))
    spy.start(directory.announce(lambda: None))
    eventually(lambda: spy.records("workers"))
    server.workers()  # by whose answer the frontend has read the record too
    source = spy.run(spy.js.pull_subscribe_bind("workers", "baton_default_prefill"))

    def pull():
        [message] = spy.run(source.fetch(1, 20))
        spy.run(message.ack())
        return seal.open("ticket", message.data, LegId)

    def claim(ticket):
        subject, body = f"baton.default.claims.{ticket.frontend}", Claim(ticket, name)
        return spy.run(spy.client.request(subject, seal.close("claim", body), 20)).data

    with ThreadPoolExecutor() as pool:
        asked = pool.submit(server.complete, **ASK)
        ticket = pull()
        assert with_role(server, "decode")[0]["pages"]["pinned"]
        assert pull() == ticket
        assert [claim(ticket), claim(ticket)] == [b"granted", b"refused"]
        assert text(asked.result()) == expected[0]

    with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2]))) as client:
        body = json.dumps(ASK)
        head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n"
        head += f"Content-Length: {len(body)}\r\n\r\n"
        client.sendall((head + body).encode())
        while (cancelled := pull()) == ticket:
            pass
    server.wait_idle()
    assert claim(cancelled) == b"refused"


def test_credentials_and_tls_pass_through_the_commands(tiny, expected, tmp_path):
    ca, key = certificate(tmp_path, "broker")
    config = f'tls {{ cert_file: "{ca}", key_file: "{key}" }}\n'
    needed = json.dumps(["baton.default.>", "$KV.baton_default.>", "$JS.>", "_INBOX.>"])
    allowed = f"permissions: {{publish: {needed}, subscribe: {needed}}}"
    config += f"authorization {{ users: [{{user: me, password: s3cret, {allowed}}}] }}"
    with NatsServer(config) as broker, NatsServer(jetstream=False) as plain, ExitStack() as stack:
        trust, url = ["--nats-options", json.dumps({"ca": ca})], broker.url.replace("nats:", "tls:")
        options = json.dumps({"ca": ca, "user": "me", "password": "s3cret"})
        serve = [*BATON, "serve", tiny, "--port", 0, "--workers", 0, *COMMON, "--cluster"]
        failing = {
            "refused the credentials": [*serve, url.replace("//", "//me:s3cr@"), *trust],
            "has no JetStream": [*BATON, "worker", tiny, *COMMON, "--join", plain.url],
        }
        failed = {said: stack.enter_context(Process(flags)) for said, flags in failing.items()}
        owner = stack.enter_context(Joiner(tiny, url, *COMMON, "--nats-options", options))
        flags = ["--workers", 0, "--cluster", url.replace("//", "//me:s3cret@"), *trust, *COMMON]
        server = stack.enter_context(Server(tiny, *flags))
        server.wait_for(1)
        assert text(server.complete(**ASK)) == expected[0]
        for said, process in failed.items():
            assert process.process.wait(60) == 1
            assert said in process.log
        assert not any("s3cr" in process.log for process in (owner, server, *failed.values()))


def test_cache_events_have_token_ids_if_asked_and_clear_after_a_loss(cluster):
    spy, publisher = cluster.spy(), BrokerEvents("default", token_ids=True)
    heard = spy.listen("baton.default.kv.host_name-0")

    async def happen():
        publisher.cached("host.name-0", CacheEvents(0, [Stored(1, None, (7,))]))  # with no broker
        publishing = asyncio.create_task(publisher.publish(spy.client))
        await asyncio.sleep(0)
        for number, event in [(1, Stored(2, 1, (8,))), (2, Removed(2)), (4, Removed(1))]:
            publisher.cached("host.name-0", CacheEvents(number, [event]))
        publisher.left("host.name-0")
        await publishing

    spy.start(happen())
    eventually(lambda: len(heard) == 5)
    batches = [msgspec.msgpack.decode(message.data)[1] for message in heard]
    cleared, stored, removed = "AllBlocksCleared", "BlockStored", "BlockRemoved"
    kinds = [[event["type"] for event in batch] for batch in batches]
    assert kinds == [[cleared], [stored], [removed], [cleared, removed], [cleared]]
    assert batches[1][0]["token_ids"] == [8]
    assert [message.headers["Baton-Batch"] for message in heard] == list("12345")


def test_a_reader_outlasts_its_bucket(cluster):
    spy, seal = cluster.spy(), Seal(SECRET, "default")
    reader = Directory(seal, list, lambda: None)
    writer = Directory(seal, lambda: [FrontendAddress("new", "tcp://127.0.0.1:1")], lambda: None)
    spy.run(reader.open(spy.client, workers=False))
    spy.start(reader.follow())
    spy.run(spy.js.delete_key_value("baton_default"))
    spy.run(writer.open(spy.client, workers=False))
    spy.start(writer.announce(lambda: None))
    eventually(lambda: reader.frontends)
    spy.run(writer.withdraw())
    eventually(lambda: not reader.frontends)
