"""Reads what the frontend needs of a model: its tokeniser, chat template and defaults."""

import dataclasses
import logging

from baton.controller.plan.plan import LaunchPlan
from baton.frontend.admission import ServedModel
from baton.media.processor.messages import Ready
from baton.models.multimodal import optional_tower
from baton.models.pooling import read_pooling
from baton.text.chat_format import ChatFormat
from baton.text.template.placeholders import Placeholders
from baton.text.template.template import ChatTemplate
from baton.text.tokenizer.tokenizer import Tokenizer
from baton.text.traced import trust

log = logging.getLogger(__name__)


def read_model(plan: LaunchPlan) -> ServedModel:
    settings, tokenizer = plan.settings, Tokenizer(plan.folder)
    placeholders = None
    if tower := optional_tower(plan.config):  # a text prompt is the same whether it is used or not
        placeholders = Placeholders(tokenizer, tower.placeholders, tower.reserved, joins_texts=True)
        tokenizer = placeholders.tokenizer
    chat_format = _chat_format(plan, tokenizer, placeholders)
    if plan.config.generates and chat_format.has_template:
        level = logging.WARNING if chat_format.lacks_format else logging.INFO
        log.log(level, "%s", chat_format.describe())
    return ServedModel(
        names=settings.model_names,
        tokenizer=tokenizer,
        chat_format=chat_format,
        defaults=plan.defaults,
        pooling=read_pooling(plan.folder),
        vocab=plan.config.vocab,
        hidden=plan.config.hidden,
        max_length=plan.max_length,
        generates=plan.config.generates,
        causal=plan.config.causal,
        # The operator's values may hold control tokens, as the template itself may.
        template_kwargs={
            name: trust(value) if isinstance(value, str) else value
            for name, value in settings.default_chat_template_kwargs.items()
        },
    )


def with_media(model: ServedModel, plan: LaunchPlan, ready: Ready) -> ServedModel:
    """Adds to the model the media placeholders that its processor has reported."""
    if optional_tower(plan.config):  # `read_model` has added them
        return model
    placeholders = Placeholders(model.tokenizer, ready.placeholders, ready.reserved)
    chat_format = _chat_format(plan, placeholders.tokenizer, placeholders)
    return dataclasses.replace(model, tokenizer=placeholders.tokenizer, chat_format=chat_format)


def _chat_format(
    plan: LaunchPlan, tokenizer: Tokenizer, placeholders: Placeholders | None
) -> ChatFormat:
    settings = plan.settings
    template = ChatTemplate(plan.folder, tokenizer, settings.chat_template, placeholders)
    if settings.chat_template is not None:
        template.check_override(settings.default_chat_template_kwargs)
    calls, reasoning = settings.tool_call_parser, settings.reasoning_parser
    return ChatFormat(tokenizer, template, calls, reasoning, plan.defaults.stop_ids)
