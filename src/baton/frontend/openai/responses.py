"""/v1/responses: the request. api/responses/ adds the state that a server stores."""

from typing import Annotated, Any, ClassVar

from msgspec import Meta, Struct
from msgspec.structs import replace

from baton.frontend.admission import AdmittedRequest, ServedModel, admit_conversation
from baton.frontend.openai.chat import ConversationRequest
from baton.frontend.openai.content import MediaItems
from baton.frontend.openai.responses_input import STORES_NOTHING, InputItem
from baton.frontend.openai.responses_output import ResponsesResponse, ResponsesWriter
from baton.frontend.openai.tools import ToolChoice, Toolset
from baton.frontend.output import OutputProcessor
from baton.frontend.requests import (
    MAX_MESSAGES,
    GenerationRequest,
    Name,
    ResponseFormat,
    Schema,
    Unsupported,
    unsupported,
)
from baton.media.intake import Attachment
from baton.text.conversation import Conversation, Turn
from baton.text.grammar.compile import Structure


class TextFormat(Struct, omit_defaults=True):
    type: str
    name: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class TextOptions(Struct):
    format: TextFormat | None = None


class ReasoningOptions(Struct):
    effort: str | None = None


class ResponsesRequest(ConversationRequest, kw_only=True):
    prefix: ClassVar[str] = "resp_"
    unsupported: ClassVar[Unsupported] = GenerationRequest.unsupported | {
        "background": [False],
        "context_management": [[]],
        "include_reasoning": [True],
        "n": [1],
        "previous_input_messages": [[]],
        "prompt": [],
        "prompt_logprobs": [],
    }

    input: str | Annotated[list[InputItem], Meta(min_length=1, max_length=MAX_MESSAGES)]
    instructions: str | None = None
    max_output_tokens: Annotated[int, Meta(ge=1)] | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    include: list[str] | None = None
    metadata: Annotated[dict[str, str], Meta(max_length=16)] | None = None
    previous_response_id: Name | None = None
    conversation: Any = None

    def _items(self) -> list[tuple[str, InputItem]]:
        if isinstance(self.input, str):
            return [("input", InputItem(role="user", content=self.input))]
        return [(f"input[{index}]", item) for index, item in enumerate(self.input)]

    def attachments(self) -> list[Attachment]:
        return [found for param, item in self._items() for found in item.attachments(param)]

    def toolset(self) -> Toolset:
        added = (item.tools for _, item in self._items() if item.type == "additional_tools")
        return Toolset(tool for tools in (self.tools, *added) for tool in tools or ())

    def limit(self) -> tuple[str, int | None]:
        if self.max_output_tokens is None and (shared := super().limit())[1] is not None:
            return shared
        return "max_output_tokens", self.max_output_tokens

    def structures(self) -> dict[str, Structure]:
        form = self.text.format if self.text else None
        structure = form and ResponseFormat(form.type, Schema(form.schema)).structure("text.format")
        return super().structures() | ({"text.format": structure} if structure else {})

    def admit(self, model: ServedModel, items: MediaItems | None = None) -> AdmittedRequest:
        if self.conversation:
            raise unsupported("conversation", "use previous_response_id")
        self._check_previous()
        scored = "message.output_text.logprobs" in (self.include or ())
        logprobs = (self.top_logprobs or 0) if scored else None
        return admit_conversation(model, self, self.as_conversation(items or {}), "input", logprobs)

    def _check_previous(self) -> None:
        if self.previous_response_id:
            raise unsupported("previous_response_id", STORES_NOTHING)

    def as_conversation(self, items: MediaItems) -> Conversation:
        turns = [Turn("system", self.instructions)] if self.instructions else []
        for param, item in self._items():
            item.add_to(turns, param, items)
        return self._conversation(turns, self.reasoning.effort if self.reasoning else None)

    def writer(self, model: ServedModel, output: OutputProcessor) -> ResponsesWriter:
        sampling, text = output.admitted.prompts[0][0].sampling, self.text
        response = ResponsesResponse(
            id=output.id,
            model=output.admitted.model_name,
            instructions=self.instructions,
            max_output_tokens=self.max_output_tokens,
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            tools=self.toolset().tools,
            tool_choice=self._repeated_choice(),
            parallel_tool_calls=self.parallel_tool_calls is not False,
            text=text if text and text.format else TextOptions(TextFormat("text")),
            metadata=self.metadata or {},
        )
        return ResponsesWriter(model, output, self, self._with_state(response))

    def _with_state(self, response: ResponsesResponse) -> ResponsesResponse:
        return response

    def _repeated_choice(self) -> str | ToolChoice:
        """`tool_choice`, in one of the forms that OpenAI's reply may have."""
        choice = self.tool_choice
        if not isinstance(choice, ToolChoice):
            return "required" if choice == "any" else choice or "auto"
        if choice.type in ("function", "custom", "allowed_tools"):
            return choice
        return ToolChoice("allowed_tools", mode="required", tools=[choice])


class StoredRequest(ResponsesRequest, kw_only=True):
    """The request as a server takes it. A batch, which has no store, takes the class above."""

    unsupported: ClassVar[Unsupported] = {
        name: values
        for name, values in ResponsesRequest.unsupported.items()
        if name != "background"
    }

    store: bool | None = None
    background: bool | None = None

    @property
    def must_be_stored(self) -> bool:
        return bool(self.store or self.background)

    def _check_previous(self) -> None:
        """The server has put the chain's items before `input`."""

    def _with_state(self, response: ResponsesResponse) -> ResponsesResponse:
        return replace(
            response,
            store=self.store is not False,
            background=bool(self.background),
            previous_response_id=self.previous_response_id or None,
        )


class ChainedRequest(StoredRequest, kw_only=True):
    """`input` begins with `earlier` stored items. Errors number the client's own items from 0."""

    earlier: int = 0

    def _items(self) -> list[tuple[str, InputItem]]:
        assert isinstance(self.input, list)
        return [
            (f"input[{at}]" if at >= 0 else f"previous_response_id[{at + self.earlier}]", item)
            for at, item in enumerate(self.input, -self.earlier)
        ]
