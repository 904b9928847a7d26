"""A worker that speaks Baton's protocol on behalf of a vLLM server, all on one event loop.

The worker ends when its server does, and frontends then treat it like any other dead worker. The
worker itself decides whether the server is stuck (monitor.py), because vLLM shows no progress
during a long prefill.
"""

import asyncio
import contextlib
import logging
import secrets
import signal
import socket
import time
from collections.abc import Coroutine
from functools import partial
from typing import Any

import uvloop
from msgspec.structs import replace

from baton.engine.message_counts import MessageCounts
from baton.models.stamp import check_unchanged
from baton.protocol import messages as m
from baton.protocol.pages import pages_for
from baton.protocol.vllm_args import given, value
from baton.protocol.workers import Ability, Endpoint, VllmSpec, WorkerInfo, WorkerSpec
from baton.worker.frontends import Peer
from baton.worker.session import News, SessionMessage, Sessions
from baton.worker.vllm.admin import run_admin_action
from baton.worker.vllm.client import ServerError
from baton.worker.vllm.encoder_cache import KEPT_SECONDS, EncoderCacheDir
from baton.worker.vllm.legs import LegTasks
from baton.worker.vllm.monitor import Monitor
from baton.worker.vllm.server import Server
from baton.worker.vllm.subscriber import Event

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.25


def serve(spec: WorkerSpec, vllm: VllmSpec) -> None:
    """Runs until the worker is dismissed or gets SIGHUP. Raises SetupError if vLLM is lost."""

    async def run() -> None:
        await VllmWorker(spec, vllm, Server(spec, vllm, held)).run()

    with contextlib.ExitStack() as held:
        uvloop.run(run())


class VllmWorker:
    def __init__(self, spec: WorkerSpec, vllm: VllmSpec, server: Server) -> None:
        self._spec, self._vllm, self._server = spec, vllm, server
        self._loop = asyncio.get_running_loop()
        self._ended: asyncio.Future[None] = self._loop.create_future()
        self._tasks: set[asyncio.Task[None]] = set()
        self._sessions = Sessions(spec, self)
        self._frontends = self._sessions.frontends
        self._message_counts = MessageCounts()
        self._legs = LegTasks(server, self._report, self._spawn)
        self._monitor = Monitor(server, self._legs, vllm.patience)
        self._incarnation = secrets.token_hex(8)
        self._reports: list[m.Report] = []
        self._batches = 0  # of cache events
        self._sends_all_keys = self._is_flushing = False

    async def run(self) -> None:
        for number in (signal.SIGHUP, signal.SIGTERM):
            self._loop.add_signal_handler(number, self.stop)
        self._spawn(self._come_up())
        try:
            await self._ended
        finally:
            self._frontends.close()
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            await self._server.client.close()

    def stop(self) -> None:
        if not self._ended.done():
            self._ended.set_result(None)

    def check_replaceable(self) -> None:
        check_unchanged(self._vllm.model, self._vllm.stamp)

    def describe(self) -> WorkerInfo:
        spec, vllm, server = self._spec, self._vllm, self._server
        abilities: set[Ability] = {"admin", "encode"}
        if spec.role != "encode":
            abilities = {"admin", "reserve", "files", "forward"}
            if vllm.url or vllm.connects or given(vllm.arguments, "kv_transfer_config"):
                abilities.add("hand_over")
        slots = value(vllm.arguments, "max_num_seqs") or spec.limits.max_num_seqs
        limits = replace(
            spec.limits,
            pages=pages_for(server.kv_tokens),
            max_num_seqs=int(slots) * max(1, len(server.ranks)),
            embedding_blocks=0,
            max_length=server.max_length,
        )
        return WorkerInfo(
            id=spec.id,
            role=self._sessions.role,
            pid=server.pid,
            host=socket.gethostname(),
            backend="vllm",
            arithmetic="vllm",
            abilities=frozenset(abilities),
            fingerprint=vllm.fingerprint,
            limits=limits,
            endpoint=Endpoint("nixl", "", self._incarnation),
            costs=self._server.timing.costs,
            cpus=spec.placement.cpus if server.process else (),
            url=server.url,
            ranks=spec.ranks,
            devices=spec.placement.devices,
            model=spec.model,
        )

    def send_status(self) -> None:
        self._flush()
        for peer in self._frontends.welcomed.values():
            peer.client.send([self._status(peer)])

    def drop_frontend(self, frontend: str, now: float) -> None:
        self._legs.drop_frontend(frontend, report=True)

    def forget_frontend(self, frontend: str, now: float) -> None:
        self._legs.drop_frontend(frontend, report=False)
        self._reports = [report for report in self._reports if report.leg.frontend != frontend]
        self._message_counts.forget(frontend)

    async def _come_up(self) -> None:
        server = self._server
        await server.come_up()
        if self._spec.role != "encode":
            try:
                vocab = self._vllm.fingerprint.config.vocab
                await self._server.timing.probe(server.client, vocab, server.max_length)
            except ServerError as error:  # a model that only embeds has no such route
                await server.check_health()
                log.info("its speed is a guess, since a trial request failed: %s", error)
        elif self._server.encoder_cache:
            self._spawn(_expire_items(self._server.encoder_cache))
        for rank, subscriber in server.subscribers.items():
            self._spawn(subscriber.follow(partial(self._on_kv_events, rank)))
        self._spawn(self._monitor.run())
        self._loop.add_signal_handler(signal.SIGTERM, self._sessions.leave)
        for address in self._spec.frontends:
            self._frontends.dial(address, time.monotonic())
        self._frontends.add_reader(self._loop, self._read)
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            server.check_process()
            self._sessions.tick(time.monotonic())

    def _read(self) -> None:
        try:
            while not self._ended.done() and (readable := self._frontends.poll(0)):
                now = time.monotonic()
                for peer in readable:
                    for message in self._frontends.receive(peer, now):
                        self._handle(peer, message, now)
        except Exception as error:
            self._fail(error)

    def _handle(self, peer: Peer, message: m.ToWorker, now: float) -> None:
        if isinstance(message, SessionMessage):
            self._sessions.handle(peer, message, now)
            return
        match message:
            case m.Heartbeat():
                self._flush()
                self._sessions.answer_heartbeat(peer, self._status(peer))
            case m.AskLoad() | m.AdminRequest():
                self._spawn(self._answer(peer.name or "", message))
            case m.Count():
                if not self._message_counts.check(message):
                    self.drop_frontend(message.frontend, now)
                self._flush()
            case m.AskCache():
                self._sends_all_keys = True
                self._flush()
            case m.ClearCache() | m.ClearMedia() | m.SetPlacement() | m.LendCores():
                pass  # admin actions reset vLLM's caches, and its cores are fixed
            case _:
                self._sessions.request_log.received(message)
                self._message_counts.received(message)
                self._legs.handle(message)

    async def _answer(self, frontend: str, question: m.Question) -> None:
        answer: m.Answer
        if isinstance(question, m.AdminRequest):
            answer = await run_admin_action(self._server.client, question)
            if question.name == "reset_prefix_cache" and not answer.problem:
                self._server.cache_index.clear()  # vLLM's own event comes only with its next step
                self._flush()
        else:
            await self._monitor.refresh()
            answer = m.LoadReport(question.number, self._monitor.load())
        self._frontends.send(frontend, [answer])

    def _status(self, peer: Peer) -> m.Status:
        others = [e for leg, e in self._legs.exchanges().items() if leg.frontend != peer.name]
        return m.Status(
            self._monitor.load(),
            self._server.timing.costs,
            self._batches,
            threads=self._spec.placement.threads,
            num_attached=0 if peer.attached else self._frontends.num_attached,
            others_streams=len(others) + self._monitor.outside_requests,
            others_tokens=sum(e.length - e.cached for e in others if not e.first_token),
            prefills=self._legs.prefills,
        )

    def _on_kv_events(self, rank: int, events: list[Event]) -> None:
        self._server.cache_index.apply(rank, events)
        self._flush()

    def _report(self, report: m.Report) -> None:
        """Queues a report, so that one step's tokens, from many connections, leave in one batch."""
        self._reports.append(report)
        self._monitor.reports_seen += 1
        if not self._is_flushing:
            self._is_flushing = True
            self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        news: list[News] = [*self._reports, *self._message_counts.sent(self._reports)]
        self._reports, self._is_flushing = [], False
        index = self._server.cache_index
        if index.events or self._sends_all_keys:
            everything = list(index.pages) if self._sends_all_keys else None
            news.insert(0, m.CacheEvents(self._batches, index.events, everything))
            index.events, self._sends_all_keys = [], False
            self._batches += 1
        self._sessions.send(news)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Starts a task. If the task fails, the worker ends with its error."""

        def ended(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()):
                self._fail(error)

        self._tasks.add(task := self._loop.create_task(work))
        task.add_done_callback(ended)
        return task

    def _fail(self, error: BaseException) -> None:
        if not self._ended.done():
            self._ended.set_exception(error)


async def _expire_items(encoder_cache: EncoderCacheDir) -> None:
    while True:
        await asyncio.to_thread(encoder_cache.expire)
        await asyncio.sleep(KEPT_SECONDS / 10)
