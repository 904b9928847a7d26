"""Reads what the frontend needs of a model: its tokeniser, chat template and defaults."""

import dataclasses

from baton.controller.plan.plan import Blueprint
from baton.frontend.admission import ServedModel
from baton.media.processor.messages import Ready
from baton.models.pooling import read_pooling
from baton.text.chat_format import Dialect
from baton.text.template.placeholders import Placeholders
from baton.text.template.template import ChatTemplate
from baton.text.tokenizer.tokenizer import Tokenizer
from baton.text.traced import trust


def read_model(blueprint: Blueprint) -> ServedModel:
    settings, tokenizer = blueprint.settings, Tokenizer(blueprint.folder)
    return ServedModel(
        names=settings.model_names,
        tokenizer=tokenizer,
        dialect=_dialect(blueprint, tokenizer),
        defaults=blueprint.defaults,
        pooling=read_pooling(blueprint.folder),
        vocab=blueprint.config.vocab,
        hidden=blueprint.config.hidden,
        max_length=blueprint.max_length,
        generates=blueprint.config.generates,
        # The operator's values may hold control tokens, as the template itself may.
        template_kwargs={
            name: trust(value) if isinstance(value, str) else value
            for name, value in settings.default_chat_template_kwargs.items()
        },
    )


def with_media(model: ServedModel, blueprint: Blueprint, ready: Ready) -> ServedModel:
    """The same model, once its processor has said how media are written in a prompt."""
    placeholders = Placeholders(model.tokenizer, ready.placeholders, ready.reserved)
    dialect = _dialect(blueprint, placeholders.tokenizer, placeholders)
    return dataclasses.replace(model, tokenizer=placeholders.tokenizer, dialect=dialect)


def _dialect(
    blueprint: Blueprint, tokenizer: Tokenizer, placeholders: Placeholders | None = None
) -> Dialect:
    settings = blueprint.settings
    template = ChatTemplate(blueprint.folder, tokenizer, settings.chat_template, placeholders)
    if settings.chat_template is not None:
        template.check_override(settings.default_chat_template_kwargs)
    return Dialect(tokenizer, template, settings.tool_call_parser, settings.reasoning_parser)
