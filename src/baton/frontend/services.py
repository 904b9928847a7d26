"""`Services`: the current `Service` of each model, and the choice of one for a request.

- A request that names a model or an adapter goes there, or is refused.
- One that names none goes to the first model that was made for its task. Failing that, it goes to
  the first that can do the task, as a chat model can embed.
- A request stays with the service that `find` gave it, even if that service is then replaced.
"""

import asyncio
import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from baton.errors import SHUTTING_DOWN, RequestError
from baton.frontend.admission import TASK_VERBS
from baton.frontend.context import RequestContext
from baton.frontend.output import OutputProcessor
from baton.frontend.requests import Task
from baton.frontend.service import AnyRequest, Service, new_id
from baton.frontend.tracker import RequestTracker

if TYPE_CHECKING:
    from baton.telemetry.tracing import Traces

# How long a request waits for a held model. OpenAI's and Anthropic's clients give up after this.
HOLD_SECONDS = 600.0
MAX_HELD = 4096  # each waiting request keeps its body in memory
_LISTED_NAMES = 16  # in an error


class Services:
    def __init__(
        self,
        *,
        log_requests: bool = False,
        log_prompts: bool = False,
        traces: "Traces | None" = None,
    ) -> None:
        self.tracker = RequestTracker(
            log_requests=log_requests, log_prompts=log_prompts, traces=traces
        )
        self._current: list[Service] = []
        self._holds: dict[str, asyncio.Event] = {}  # by model; set when the hold ends
        self._closed = False

    def __iter__(self) -> Iterator[Service]:
        return iter(self._current)

    @property
    def first(self) -> Service:
        return self._current[0]

    @property
    def max_length(self) -> int:
        """The longest context of any model. It limits a body, whose model is not yet known."""
        return max(service.model.max_length for service in self)

    def add(self, service: Service) -> None:
        self._current.append(service)

    def replace(self, old: Service, new: Service) -> None:
        self._current[self._current.index(old)] = new

    def named(self, name: str | None) -> Service:
        """The service of a model's or an adapter's name. With no name, the first."""
        if found := self._lookup(name) if name else self.first:
            return found
        assert name
        names = [service.name for service in self] + [a for each in self for a in each.adapters]
        raise RequestError(
            f"there is no model {name[:200]!r}; this server has {_listed(names)}",
            param="model",
            status=404,
            code="model_not_found",
        )

    def choose(self, name: str | None, task: Task | None) -> Service:
        """Like `find`, but does not wait. Every model can do the task None, which is tokenising."""
        if task is None:  # token ids are most often wanted for a prompt
            generators = (each for each in self if each.model.main_task == "generate")
            return self.named(name) if name else next(generators, self.first)
        able = [service for service in self if not service.model.refusal(task)]
        able.sort(key=lambda service: service.model.main_task != task)
        service = able[0] if able and not name else self.named(name)
        if not (reason := service.model.refusal(task)):
            return service
        if len(self._current) == 1:
            raise RequestError(reason, param="model")
        verb = TASK_VERBS[task]
        advice = f"To {verb}, name {able[0].name!r}" if able else f"No model here can {verb}"
        raise RequestError(f"{name or service.name!r}: {reason}. {advice}", param="model")

    async def find(self, name: str | None, task: Task | None) -> Service:
        """Chooses a request's service, and waits while its model is held.

        Use the service before the next `await`, or it may look idle and be closed.
        """
        while hold := self._holds.get((service := self.choose(name, task)).name):
            await self._wait(service, hold)
        return service

    async def start(
        self, request: AnyRequest, context: RequestContext
    ) -> tuple[Service, OutputProcessor]:
        """Starts a request on its service. The caller must `release` the output there."""
        service = await self.find_for(request, context)
        return service, await service.start(request, context)

    async def find_for(self, request: AnyRequest, context: RequestContext) -> Service:
        """Like `find`, and it records a refusal."""
        try:
            return await self.find(request.model, request.task)
        except RequestError as error:
            self.refused(error, request.model, new_id(request.prefix), context)
            raise

    def refused(
        self, error: RequestError, model: str | None, name: str, context: RequestContext
    ) -> None:
        """Records a request that reached no service: under the model it names, or the first."""
        service = self._lookup(model) or self.first
        self.tracker.refused(service.record(name, context), error)

    @contextlib.contextmanager
    def hold(self, name: str) -> Iterator[None]:
        """Makes new requests for a model wait until the block ends."""
        name = self.named(name).name
        assert name not in self._holds
        self._holds[name] = asyncio.Event()
        try:
            yield
        finally:
            self._holds.pop(name).set()

    def close(self) -> None:
        self._closed = True
        for hold in self._holds.values():
            hold.set()
        self.tracker.close()

    def _lookup(self, name: str | None) -> Service | None:
        return next((s for s in self if name in s.model.names or name in s.adapters), None)

    async def _wait(self, service: Service, hold: asyncio.Event) -> None:
        loading = f"{service.name!r} is loading new weights"
        if self._closed:
            raise RequestError(SHUTTING_DOWN, status=503)
        if sum(each.metrics.held for each in self) >= MAX_HELD:
            message = f"{loading}, and {MAX_HELD} requests are waiting; try again shortly"
            raise RequestError(message, status=429)
        service.metrics.held += 1
        try:
            await asyncio.wait_for(hold.wait(), HOLD_SECONDS)
        except TimeoutError:
            message = f"{loading}, and was not ready within {HOLD_SECONDS:.0f} s"
            raise RequestError(message, status=503) from None
        finally:
            service.metrics.held -= 1


def _listed(names: list[str]) -> str:
    rest = len(names) - _LISTED_NAMES
    return ", ".join(map(repr, names[:_LISTED_NAMES])) + (f" and {rest} more" if rest > 0 else "")
