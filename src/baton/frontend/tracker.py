"""Tracks the running requests of every model, and records how each one ends."""

import contextlib
import logging
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from baton.errors import RequestError
from baton.frontend.context import RequestContext
from baton.frontend.executors import Executors
from baton.frontend.output import OutputProcessor
from baton.frontend.reply_memory import ReplyMemory
from baton.log import note
from baton.protocol.sequence import OPERATOR
from baton.router.dispatcher import Dispatcher
from baton.router.handoff import RoutedSequence
from baton.telemetry.history import RecentDepartures, RecentFlows, RecentRequests
from baton.telemetry.metrics import Metrics, ModelMetrics, Outcome
from baton.telemetry.request_log import LegLogger

if TYPE_CHECKING:
    from baton.telemetry.tracing import Traces

log = logging.getLogger(__name__)

_LOGGED_CHARACTERS = 2000
_LOGGED_ID = 200


class Record(NamedTuple):
    """What the logs, metrics and traces need to know of a request."""

    id: str  # the response id
    model: str
    metrics: ModelMetrics
    context: RequestContext


class RequestTracker:
    """One for the server, so that its limits and its history cover all models."""

    def __init__(
        self,
        *,
        log_requests: bool = False,
        log_prompts: bool = False,
        traces: "Traces | None" = None,
    ) -> None:
        self.executors = Executors()
        self.metrics = Metrics()
        self.recent = RecentRequests()
        self.hand_offs, self.departures = RecentFlows(), RecentDepartures()
        self.replies = ReplyMemory()
        self._log_requests = log_requests
        self._log_prompts = log_prompts
        self._traces = traces
        self._running: dict[OutputProcessor, Record] = {}

    def watch(self, model: str, dispatcher: Dispatcher) -> None:
        dispatcher.observers += [self.hand_offs, self.departures.observer(model), self.replies]
        if self._log_requests:
            dispatcher.observers.append(LegLogger())

    def admitted(self, record: Record, prompt_tokens: int) -> None:
        resumed = record.context.resumed or None
        self._log_event("request_admitted", record, prompt_tokens=prompt_tokens, resumed=resumed)

    def started(
        self, record: Record, output: OutputProcessor, decode: Callable[[Sequence[int]], str]
    ) -> None:
        self._running[output] = record
        adapter = output.admitted.model_name if output.admitted.adapter else None
        user, seqs = record.context.user, output.stream.seqs
        self.recent.add(output.id, user, seqs, output.sent_tokens, record.model, adapter)
        if self._log_prompts:
            for choices in output.admitted.prompts:
                log.info("%s: prompt %r", output.id, decode(choices[0].prompt)[:_LOGGED_CHARACTERS])

    def holding(self, output: OutputProcessor) -> contextlib.AbstractAsyncContextManager[None]:
        """Bounds the memory of a reply while it is sent."""
        return self.replies.holding(output, output.admitted.prompts[0][0].user)

    def ended(self, output: OutputProcessor) -> None:
        if not (record := self._running.pop(output, None)):
            return
        seqs = output.stream.seqs
        error = next((seq.error for seq in seqs if seq.error), None)
        completed = output.finished and not output.cancelled
        if output.refusal:
            self.refused(record, output.refusal)
            return
        self._end(
            "failed" if error else "completed" if completed else "aborted",
            record,
            seqs,
            error,
            adapter=output.admitted.model_name if output.admitted.adapter else None,
            prompt_tokens=output.prompt_tokens,
            cached_tokens=output.cached_tokens,
            completion_tokens=output.completion_tokens,
            drafted_tokens=sum(leg.counts.drafted for seq in seqs for leg in seq.legs),
            accepted_tokens=sum(leg.counts.accepted for seq in seqs for leg in seq.legs),
            seconds=round(time.monotonic() - seqs[0].arrived, 4),
        )

    def refused(self, record: Record, error: RequestError) -> None:
        """Records a refusal. The error's message is not logged, since it may quote the request."""
        outcome: Outcome = "invalid" if error.status < 500 else "failed"
        outcome = "overloaded" if error.status == 429 else outcome
        self._end(outcome, record, error=error)

    def abandoned(self, record: Record) -> None:
        """Records a request whose client left before it was admitted."""
        self._end("aborted", record)

    def abort(self, name: str, user: str = OPERATOR) -> list[str]:
        """Aborts the user's running requests that have this id, and returns their response ids.

        `name` is a response id or a client's request id. The operator can also abort another user's
        request, but only by its response id.
        """

        def is_meant(output: OutputProcessor, context: RequestContext) -> bool:
            if name in (output.id, output.alias):
                return user in (context.user, OPERATOR)
            return name == context.request_id and user == context.user

        found = [o for o, record in self._running.items() if is_meant(o, record.context)]
        found = [output for output in found if not output.finished]
        for output in found:
            output.cancelled = True
            output.abort()
        return [output.id for output in found]

    def supersede(self, response_id: str) -> None:
        """Ends a stream that its client is resuming, if its old connection still looks alive."""
        for output in [each for each in self._running if each.id == response_id]:
            output.cancelled = True
            output.abort()
            self.ended(output)
            message = "this stream has been resumed on another connection"
            self.replies.cut(output, RequestError(message, status=409, code="stream_resumed"))

    def close(self) -> None:
        self.executors.close()
        if self._traces:
            self._traces.close()

    def _end(
        self,
        outcome: Outcome,
        record: Record,
        seqs: Sequence[RoutedSequence] = (),
        error: RequestError | None = None,
        **details: object,
    ) -> None:
        context = record.context
        record.metrics.requests[outcome] += 1
        self.recent.end(record.id, context.user, outcome, error, record.model)
        details = {"model": record.model, "status": error.status if error else None} | details
        self._log_event("request_ended", record, outcome=outcome, **details)
        if self._traces:
            details["outcome"] = outcome
            self._traces.write(record.id, context.trace, context.arrived, seqs, details)

    def _log_event(self, event: str, record: Record, **details: object) -> None:
        if self._log_requests:
            given = record.context.request_id
            note(event, record.id, client_request_id=given and given[:_LOGGED_ID], **details)
