"""One vLLM server, started by the worker or adopted by URL: its health, load, cache and speed."""

import asyncio
import contextlib
import logging
import os
import re
import socket
import time
from urllib.parse import urlsplit

import psutil
import zmq
from msgspec import Struct

from baton.cluster.host import ports
from baton.engine.costs import guess_costs
from baton.errors import SetupError
from baton.protocol.vllm_args import given
from baton.protocol.workers import VllmSpec, WorkerSpec
from baton.worker.vllm import launch
from baton.worker.vllm.cache_index import CacheIndex
from baton.worker.vllm.client import Client, ServerError
from baton.worker.vllm.encoder_cache import EncoderCacheDir
from baton.worker.vllm.metrics import Rank, read_ranks
from baton.worker.vllm.process import Process
from baton.worker.vllm.subscriber import Subscriber
from baton.worker.vllm.timing import Timing

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.25
_REMINDER_SECONDS = 30.0


class _Card(Struct):
    id: str
    root: str | None = None
    parent: str | None = None  # of a LoRA adapter
    max_model_len: int | None = None


class _Cards(Struct):
    data: list[_Card]


class _Source(Struct):
    endpoint: str
    replay_endpoint: str | None = None


class Server:
    def __init__(self, spec: WorkerSpec, vllm: VllmSpec, held: contextlib.ExitStack) -> None:
        """The server's ports and process are released when `held` closes."""
        self.cache_index = CacheIndex(vllm.fingerprint.digest())
        self.timing = Timing(guess_costs(vllm.fingerprint.config, spec.placement.threads))
        self.encoder_cache = EncoderCacheDir(vllm.encoder_cache) if vllm.encoder_cache else None
        self.process: Process | None = None
        self.ranks: dict[int, Rank] = {}
        self.max_length = vllm.fingerprint.config.max_positions
        self.subscribers: dict[int, Subscriber] = {}
        self._vllm = vllm
        self._has_kv = spec.role != "encode"
        self._is_lost = False
        self.url = vllm.url or self._start(spec, held)
        self.client = Client(self.url)

    def _start(self, spec: WorkerSpec, held: contextlib.ExitStack) -> str:
        count = launch.data_ranks(self._vllm)
        # Other hosts connect only to NIXL's side channel.
        side_channel = (
            ports.reserve_within(spec.data_ports, count, held)
            if spec.data_ports
            else ports.reserve(count, held)
        )
        http, *publishers = (ports.reserve(size, held) for size in (1, count, count))
        taken = launch.Ports(http, side_channel, *publishers)
        if self._has_kv and not given(self._vllm.arguments, "kv_events_config"):
            # Given a plain address, vLLM's publishers connect to it, so the subscribers bind.
            events, replay = (f"tcp://{launch.HOST}:{port}" for port in taken[2:])
            for rank in range(count):
                addresses = _of_rank(events, rank), _of_rank(replay, rank)
                self.subscribers[rank] = Subscriber(*addresses, binds=True)
        command = launch.command(spec, self._vllm, taken)
        self.process = process = Process(
            command, launch.environment(spec, self._vllm, taken, os.environ)
        )
        held.callback(lambda: process.end(at_once=self._is_lost))
        return f"http://{launch.HOST}:{taken.http}"

    async def come_up(self) -> None:
        """Waits until the server is healthy, and checks it. The owner sets the deadline."""
        reminded = -_REMINDER_SECONDS
        while problem := await self._problem():
            self.check_process()
            if not self.process and time.monotonic() - reminded >= _REMINDER_SECONDS:
                reminded = time.monotonic()
                log.warning("waiting for vLLM at %s: %s", self.url, problem)
            await asyncio.sleep(_RETRY_SECONDS)
        try:
            self._check_model((await self.client.read("/v1/models", _Cards)).data)
            await self.measure()
        except ServerError as error:
            advice = "; set VLLM_API_KEY to its key" * (error.status == 401)
            raise SetupError(f"vLLM at {self.url} cannot be used: {error}{advice}") from error
        if self._has_kv and not self.subscribers:
            await self._find_events()
        if self.process:
            self.process.forget_errors()

    @property
    def pid(self) -> int:
        """The server's pid, or 0 for an adopted one on another host or of another user."""
        if self.process:
            return self.process.pid
        address = urlsplit(self.url)
        if address.hostname not in ("localhost", "::1", launch.HOST, socket.gethostname()):
            return 0
        with contextlib.suppress(psutil.Error):
            for each in psutil.net_connections("tcp"):
                if each.status == psutil.CONN_LISTEN and each.laddr[1:] == (address.port,):
                    return each.pid or 0
        return 0

    @property
    def kv_tokens(self) -> int:
        """The size of the KV pool. It is at least one context, in case there are no metrics."""
        if not self._has_kv:
            return 0
        return max(self.max_length, sum(rank.kv_tokens for rank in self.ranks.values()))

    async def measure(self) -> None:
        self.ranks = read_ranks(await self.client.call("GET", "/metrics"))

    def check_process(self) -> None:
        if self.process and (ending := self.process.ending()):
            raise self.lost(ending)

    async def check_health(self) -> None:
        """Raises SetupError, which ends the worker, if two health checks in a row fail."""
        if await self._problem() and (problem := await self._problem()):
            self.check_process()
            raise self.lost(f"vLLM at {self.url} is down: {problem}")

    def lost(self, how: str) -> SetupError:
        self._is_lost = True
        return SetupError(how)

    async def _problem(self) -> str | None:
        try:
            async with asyncio.timeout(self._vllm.patience / 2):
                await self.client.call("GET", "/health")
        except (ServerError, TimeoutError) as error:
            return str(error) or "it does not answer"
        return None

    def _check_model(self, cards: list[_Card]) -> None:
        """Checks the model's name: the frontend tokenises, so another would answer nonsense."""
        cards = [card for card in cards if not card.parent]
        name = self._vllm.model.rstrip("/").rpartition("/")[2].lower()
        known = [each for card in cards for each in (card.id, card.root or "")]
        parts = {part for each in known for part in re.split(r"/|--", each.lower())}
        if not self.process and name not in parts:
            raise SetupError(
                f"vLLM at {self.url} serves {', '.join(card.id for card in cards)}, "
                f"and not {self._vllm.model}; if they are one model, add that name to its "
                "--served-model-name"
            )
        self.max_length = min((c.max_model_len or self.max_length for c in cards), default=0)

    async def _find_events(self) -> None:
        sources: dict[int, _Source] = {}
        for rank in (self.ranks or [0]) if self._vllm.events else ():
            sources[rank] = _Source(*(_of_rank(each, rank) for each in self._vllm.events))
        with contextlib.suppress(ServerError):
            sources = sources or await self.client.read("/kv_event_sources", dict[int, _Source])
        if not sources:
            log.warning(
                "vLLM at %s names no KV events, so routing will not know its cache; "
                "see --vllm-events",
                self.url,
            )
        host = urlsplit(self.url).hostname or launch.HOST
        for rank, source in sources.items():
            endpoint, replay = source.endpoint, source.replay_endpoint
            # If vLLM reports a plain address, its publisher connects there and does not bind.
            binds = not self._vllm.events and endpoint.startswith(f"tcp://{launch.HOST}:")
            try:
                replay = replay and _at_host(replay, host)
                subscriber = Subscriber(_at_host(endpoint, host), replay, binds=binds)
            except zmq.ZMQError as error:
                raise SetupError(f"cannot follow KV events at {endpoint}: {error}") from None
            self.subscribers[rank] = subscriber


def _of_rank(endpoint: str, rank: int) -> str:
    if not (rank and endpoint.startswith("tcp:")):
        return endpoint
    return re.sub(r"\d+$", lambda port: str(int(port[0]) + rank), endpoint)


def _at_host(endpoint: str, host: str) -> str:
    """Replaces a wildcard in the endpoint with the server's host."""
    host = f"[{host}]" if ":" in host else host
    return re.sub(r"//(\*|0\.0\.0\.0|\[::\]):", f"//{host}:", endpoint)
