"""Runs a batch. This thread reads and writes the files, and the runtime's loop runs requests."""

import asyncio
import contextlib
import hashlib
import itertools
import logging
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path

import msgspec

from baton.config.settings import Settings
from baton.controller.plan.plan import LaunchPlan
from baton.errors import RequestError, SetupError
from baton.frontend.openai.completions import CompletionRequest
from baton.frontend.output import Delta
from baton.frontend.pooling.request import PoolingRequest
from baton.frontend.requests import each_prompt
from baton.frontend.service import AnyRequest, new_id
from baton.llm.batch.input import Line, count_requests, open_input, read_lines
from baton.llm.batch.output import MODEL_DIGITS, OutputFile, Result
from baton.llm.calls import BaseCall
from baton.llm.progress import progress
from baton.llm.runtime import Runtime, plan_without_http
from baton.models.lora import read_adapter
from baton.models.pooling import read_pooling

log = logging.getLogger(__name__)

# Results wait in memory for the lines before them. These bound how far reading gets ahead of
# writing, while leaving enough work to fill the workers behind one long answer.
_LINES_PER_SLOT = 8
_INPUT_BYTES = 128 << 20
_RESULT_BYTES = 128 << 20
# The files and settings that shape an answer, beside the weights and the tokeniser.
_MODEL_FILES = (
    *("config.json", "generation_config.json", "tokenizer_config.json", "modules.json"),
    *("chat_template.jinja", "chat_template.json"),
)
_MODEL_SETTINGS = (
    *("model_names", "quantization", "kv_type", "max_model_len", "engine", "vllm_args"),
    *("chat_template", "default_chat_template_kwargs", "tool_call_parser", "reasoning_parser"),
    *("generation_config", "override_generation_config", "mm_processor_kwargs"),
)


def run_batch(settings: Settings, source: Path, target: Path) -> None:
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(open_input(source))
        total = count_requests(file)
        output = stack.enter_context(contextlib.closing(OutputFile(target)))
        output.read_earlier(read_lines(file))
        plans = plan_without_http(settings)
        for plan in plans:
            stack.callback(plan.engine.close)
        output.start(_models_digest(plans))
        if output.lines:
            log.info("%s already has %d of the %d results", target, output.lines, total)
        if output.lines < total:
            runtime = stack.enter_context(contextlib.closing(Runtime(plans)))
            with progress(total, True, "Requests", output.lines) as advance:
                remaining = itertools.islice(read_lines(file), output.lines, None)
                _Window(runtime, output, advance).run(remaining)
    log.info("%s has %d results, of which %d are errors", target, output.lines, output.errors)


class _Window:
    """The lines that have been read and not yet written."""

    def __init__(self, runtime: Runtime, output: OutputFile, advance: Callable[[], None]) -> None:
        self._runtime, self._output, self._advance = runtime, output, advance
        self._pending: deque[tuple[Line, Future[Result]]] = deque()
        self._input_bytes = 0
        self._made_bytes = 0  # only the runtime's loop adds to this
        self._written_bytes = 0
        # Lines wait here, unparsed, and start in order. So the oldest is never the one held back.
        self._starting = asyncio.Lock()
        self._slots = asyncio.Semaphore(2 * runtime.runner.slots)
        self._written = asyncio.Event()

    def run(self, lines: Iterator[Line]) -> None:
        most = _LINES_PER_SLOT * self._runtime.runner.slots
        try:
            for line in lines:
                self._pending.append((line, self._runtime.submit(self._answer(line))))
                self._input_bytes += line.size
                while self._pending and (
                    self._pending[0][1].done()
                    or len(self._pending) >= most
                    or self._input_bytes > _INPUT_BYTES
                ):
                    self._write_oldest()
            while self._pending:
                self._write_oldest()
        except RequestError as error:
            raise SetupError(
                f"stopped after {self._output.lines} results: {error}. The same command resumes"
            ) from None

    def _write_oldest(self) -> None:
        line, future = self._pending.popleft()
        self._output.append(line, result := self._runtime.wait(future))
        self._input_bytes -= line.size
        self._written_bytes += len(result.body)
        self._runtime.soon(self._written.set)

    async def _answer(self, line: Line) -> Result:
        async with self._starting:
            await self._slots.acquire()
            while self._made_bytes - self._written_bytes > _RESULT_BYTES:
                self._written.clear()
                await self._written.wait()
        try:
            result = await self._compute(line)
        finally:
            self._slots.release()
        self._made_bytes += len(result.body)
        self._advance()
        return result

    async def _compute(self, line: Line) -> Result:
        runner = self._runtime.runner
        try:
            call = _BatchCall(line.request(runner.services.max_length))
            await runner.finish(call)
            return await asyncio.to_thread(call.read)
        except RequestError as error:
            if error.status in (429, 503):  # not the line's fault, so leave it for the next run
                raise
            return Result.failure(new_id("req_"), error)
        except Exception:
            log.exception("line %d failed", line.number)
            failure = RequestError("internal error; the log has the details", status=500)
            return Result.failure(new_id("req_"), failure)


class _BatchCall(BaseCall[Result]):
    def __init__(self, request: AnyRequest) -> None:
        if isinstance(request, PoolingRequest):
            sequences = len(request.inputs())
        elif isinstance(request, CompletionRequest):
            sequences = len(each_prompt(request.prompt, "prompt")) * (request.n or 1)
        else:
            sequences = request.n or 1
        super().__init__("", request, sequences)

    def read(self) -> Result:
        """The body that the server would have sent."""
        assert self.service
        assert self.output
        choices: list[list[Delta]] = [[] for _ in self.output.stream.seqs]
        for delta in self.unread:
            choices[delta.choice].append(delta)
        parts = self.request.writer(self.service.model, self.output).parts(choices)
        return Result(self.output.id, b"".join(parts))


def _models_digest(plans: list[LaunchPlan]) -> str:
    parts = [part for plan in plans for part in _model_parts(plan)]
    return hashlib.sha256(msgspec.json.encode(parts, order="sorted")).hexdigest()[:MODEL_DIGITS]


def _model_parts(plan: LaunchPlan) -> list[object]:
    """Leaves out what changes no answer, so that a run may resume with other workers."""
    settings, fingerprint = plan.settings, plan.engine.fingerprint
    files = [plan.folder / name for name in _MODEL_FILES]
    with contextlib.suppress(OSError):  # --chat-template may be the text, and too long for a name
        if (template := Path(settings.chat_template or "").expanduser()).is_file():
            files.append(template)
    parts: list[object] = [
        fingerprint.checkpoint or [settings.model, settings.revision],
        fingerprint.tokenizer,
        fingerprint.tower,
        [path.read_bytes() if path.exists() else None for path in files],
        [getattr(settings, name) for name in _MODEL_SETTINGS],
    ]
    # These come last, and only where they apply, so that an earlier release's results resume.
    if fingerprint.head or not plan.config.causal:
        parts += [fingerprint.head, read_pooling(plan.folder)]
    for module in settings.lora_modules:
        parts += [module.name, read_adapter(module.path, plan.config, plan.folder).digest]
    return parts
