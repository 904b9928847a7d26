"""Starts and tracks requests, for the HTTP routes and the Python classes alike."""

import asyncio
import logging
import secrets
from concurrent.futures import ThreadPoolExecutor

from baton.api.admission import Job, ServedModel
from baton.api.answer import Answer
from baton.api.chat import Chat
from baton.api.completions import Completion
from baton.api.embeddings import Embed
from baton.api.requests import Generation
from baton.api.responses import Respond
from baton.api.status import RecentRequests
from baton.protocol.errors import RequestError
from baton.router.dispatcher import Dispatcher

log = logging.getLogger(__name__)

Work = Completion | Chat | Respond | Embed

# A prompt up to this long is admitted in less time than it takes to hand it to a thread.
_INLINE_LENGTH = 512
_LOGGED_CHARACTERS = 2000
# Requests that may wait for a grammar thread. Each holds its body, and may take seconds.
MAX_COMPILING = 1024


class Service:
    def __init__(
        self,
        model: ServedModel,
        dispatcher: Dispatcher,
        *,
        log_requests: bool = False,
        log_prompts: bool = False,
    ) -> None:
        self.model = model
        self.recent = RecentRequests()
        self._dispatcher = dispatcher
        self._log_requests = log_requests
        self._log_prompts = log_prompts
        self._running: dict[Answer, str | None] = {}  # with the client's name for each
        # Threads of their own, so that slow grammars hold up only one another.
        self._grammar_threads = ThreadPoolExecutor(4, "baton-grammar")
        self._compiling = 0

    async def start(self, request: Work, client_id: str | None = None) -> Answer:
        """The caller must `release` the answer, however it ends."""
        self.model.check_name(request.model)
        job = await self._admit(request)
        answer = Answer(
            request.prefix + secrets.token_hex(16), job, self.model.tokenizer, self._dispatcher
        )
        self._running[answer] = client_id or request.request_id
        self.recent.add(answer.id, answer.stream.relays)
        if self._log_prompts:
            for choices in job.prompts:
                text = self.model.tokenizer.decode(choices[0].prompt, keep_special=True)
                log.info("%s: prompt %r", answer.id, text[:_LOGGED_CHARACTERS])
        return answer

    def release(self, answer: Answer) -> None:
        self._running.pop(answer, None)
        answer.abort()

    def abort(self, name: str) -> list[str]:
        """Ends the running requests with this response id or client's id, and gives their ids."""
        found = [
            a for a, client in self._running.items() if name in (a.id, client) and not a.finished
        ]
        for answer in found:
            answer.abort()
        return [answer.id for answer in found]

    async def _admit(self, request: Work) -> Job:
        if isinstance(request, Generation) and request.needs_grammar():
            return await self._compile(request)
        if isinstance(request, Completion) and _is_short(request):
            return request.admit(self.model)
        return await asyncio.to_thread(request.admit, self.model)

    async def _compile(self, request: Work) -> Job:
        if self._compiling >= MAX_COMPILING:
            raise RequestError("too many grammars are waiting; try again shortly", status=429)
        self._compiling += 1
        try:
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(self._grammar_threads, request.admit, self.model)
        finally:
            self._compiling -= 1


def _is_short(request: Completion) -> bool:
    prompt = request.prompt
    is_one = isinstance(prompt, str) or not prompt or isinstance(prompt[0], int)
    return is_one and len(prompt) <= _INLINE_LENGTH
