"""`Attempt`: one connection's part in a stream, which either begins the stream or resumes it."""

import secrets
import time
from collections.abc import Mapping
from typing import Any

from baton.errors import RequestError
from baton.frontend.admission import AdmittedRequest
from baton.frontend.origin import SEED_BYTES, Origin
from baton.frontend.resume import checks
from baton.frontend.resume.event_id import CHECK_BYTES, EventId, Head, cannot_resume
from baton.frontend.resume.lanes import lane_count
from baton.protocol.workers import WorkerInfo


class Attempt:
    """The constructor and `check_prompt` take time in proportion to the request's size."""

    def __init__(self, prefix: str, body: Mapping[str, Any], user: str, last_id: str = "") -> None:
        """`prefix` begins the route's response ids. `last_id` is the client's Last-Event-ID."""
        self.last_id = last_id
        self.last = last = EventId.parse(last_id) if last_id else None
        created, seed = (
            last.head[:2] if last else (int(time.time()), secrets.token_bytes(SEED_BYTES))
        )
        request = checks.request_hash(prefix, body, user, created, seed)
        self.origin = Origin(prefix + request[-16:].hex(), created, seed.hex())
        # A new stream's other checks are filled in when they are known.
        self.head = last.head if last else Head(created, seed, request[:CHECK_BYTES], b"", b"")
        if self.head.request_check != request[:CHECK_BYTES]:
            raise cannot_resume("it was the answer to another request, or for another API key")

    def check_prompt(self, admitted: AdmittedRequest) -> None:
        check = checks.prompt_check(admitted)
        if not self.last:
            self.head = self.head._replace(prompt_check=check)
        elif check != self.head.prompt_check:
            raise cannot_resume(
                "the chat template, the tokeniser, the adapter, a linked file or the model's "
                "defaults have changed"
            )
        elif len(self.last.counts) != lane_count(sum(map(len, admitted.prompts))):
            raise cannot_resume("its id is for another number of choices")

    def check_workers(self, workers: list[WorkerInfo], *, mixed: bool) -> None:
        """Refuses to resume unless these workers would compute the same answer again."""
        if not workers:
            raise RequestError("no worker is ready; try again shortly", status=503)
        if mixed or not all(map(checks.repeats_answers, workers)):
            raise cannot_resume(
                "this frontend does not have its tokens, and vLLM, torch on a CPU or "
                "--allow-mixed may not give the same ones again"
            )
        if checks.weights_check(workers) != self.head.weights_check:
            raise cannot_resume("the model's weights, tokeniser or arithmetic have changed")
