"""What a server tells its successor, so that what was changed at run time is not undone.

Like the link's messages, `State` is a format between releases.
"""

import logging
import os

import msgspec
from msgspec import Raw, Struct

from baton.config.settings import Settings
from baton.controller.plan.plan import LaunchPlan
from baton.errors import RequestError, SetupError
from baton.server.frontend import Frontend
from baton.server.upgrade import joiners

log = logging.getLogger(__name__)

VERSION = 1


class Source(Struct, frozen=True):
    path: str
    revision: str | None = None

    @classmethod
    def of(cls, settings: Settings) -> "Source":
        return cls(settings.model, settings.revision)


class LoadedAdapter(Struct):
    name: str
    path: str
    digest: str


class Model(Struct):
    name: str
    configured: Source
    served: Source  # another, if weights were swapped in
    digest: str  # of the served weights
    context: int
    adapters: list[LoadedAdapter]  # those loaded at run time
    joined: list[str] = []  # the ids of the workers that have joined over HTTP
    kv_events: str | None = None  # the endpoint, as configured


class _Versioned(Struct):
    version: int


class State(_Versioned):
    host: str
    port: int  # as configured, so it may be 0
    models: list[Model]
    variables: dict[str, str]  # of the environment, which name what the two servers share


def describe(frontend: Frontend, settings: Settings) -> Raw:
    """`settings` are those that the server was started with."""
    models, paths = [], frontend.changes.adapter_paths
    deployments = frontend.deployments.current.values()
    for configured, each in zip(settings.each_model(), deployments, strict=True):
        loaded = each.service.adapters.items()
        models.append(
            Model(
                name=each.name,
                configured=Source.of(configured),
                served=Source.of(each.plan.settings),
                digest=each.plan.engine.fingerprint.checkpoint,
                context=each.service.model.max_length,
                adapters=[LoadedAdapter(n, paths[n], a.digest) for n, a in loaded if n in paths],
                joined=joiners.of(each),
                kv_events=configured.kv_events,
            )
        )
    variables = {name: value for name, value in os.environ.items() if name.startswith("_BATON_")}
    return Raw(msgspec.json.encode(State(VERSION, settings.host, settings.port, models, variables)))


class Inheritance:
    """A successor's side. A method raises SetupError if it cannot serve as the old one does."""

    def __init__(self, encoded: Raw, settings: Settings) -> None:
        check_version(msgspec.json.decode(encoded, type=_Versioned).version, VERSION)
        state = msgspec.json.decode(encoded, type=State)
        for name in ("host", "port"):
            if (old := getattr(state, name)) != (new := getattr(settings, name)):
                raise SetupError(f"--{name} was {old} and is now {new}, which needs a restart")
        self.variables = state.variables
        self.kv_endpoints = {model.kv_events for model in state.models if model.kv_events}
        # A model is known by its name or, if it has been renamed, by its configured weights.
        configured = {each.model_names[0]: Source.of(each) for each in settings.each_model()}
        self._configured, self._models = configured, dict[str, Model]()
        for model in sorted(state.models, key=lambda each: each.name not in configured):
            free = {n: source for n, source in configured.items() if n not in self._models}
            renamed = (name for name, source in free.items() if source == model.configured)
            if name := model.name if model.name in free else next(renamed, ""):
                self._models[name] = model
            else:
                log.warning(
                    "%s is no longer among the models, so it will not be served", model.name
                )
        self.joined = {name: model.joined for name, model in self._models.items()}

    def keep_weights(self, plan: LaunchPlan) -> LaunchPlan:
        """Plans the weights that were swapped in, unless the settings now name others."""
        name = plan.settings.model_names[0]
        if not (model := self._models.get(name)) or model.served == model.configured:
            return plan
        path = model.served.path
        if self._configured[name] != model.configured:
            log.warning("%s is now set to %s, which replaces %s", name, plan.settings.model, path)
            return plan
        advice = "swap in weights that are on disk, and upgrade again"
        try:
            swapped = plan.with_weights(path, model.served.revision)
        except SetupError as error:
            raise SetupError(f"{name} has the weights of {path}: {error}; {advice}") from error
        finally:
            plan.engine.close()
        if swapped.engine.fingerprint.checkpoint != model.digest:
            swapped.engine.close()
            raise SetupError(f"{path} has changed since {name} got its weights; {advice}")
        log.info("%s keeps the weights of %s", name, path)
        return swapped

    async def restore(self, frontend: Frontend) -> None:
        """Checks the contexts, and loads the adapters. Call it once the workers are ready."""
        for name, model in self._models.items():
            deployment = frontend.deployments.current[name]
            plan, context = deployment.plan, deployment.service.model.max_length
            is_chosen = plan.settings.max_model_len or plan.settings.kv_tokens
            if context < min(model.context, plan.config.max_positions) and not is_chosen:
                raise SetupError(
                    f"beside the old workers, memory holds a context of only {context} tokens for "
                    f"{name}, which has {model.context}; set --max-model-len, or restart"
                )
            for adapter in model.adapters:
                advice = "load it again or unload it, and upgrade again"
                try:
                    await frontend.load_adapter(adapter.name, adapter.path, name, replace=True)
                except RequestError as error:
                    raise SetupError(f"the adapter {adapter.name!r}: {error}; {advice}") from error
                if deployment.service.adapters[adapter.name].digest != adapter.digest:
                    raise SetupError(f"the adapter {adapter.name!r} has changed on disk; {advice}")


def check_version(theirs: int, ours: int) -> None:
    if theirs != ours:
        raise SetupError(
            f"the running server hands over in format {theirs}, and this release reads only "
            f"format {ours}; restart the server"
        )
