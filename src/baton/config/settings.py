"""`Settings`: all the groups as one flat object, with checks and derived values."""

import contextlib
import ipaddress
import re
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import urlsplit

import msgspec

from baton.config.groups import MAX_WORKERS, SERVER_SETTINGS, JoinGroup, ServeGroups, SharedGroups
from baton.config.slices import WorkerShape, read_slices
from baton.errors import SetupError
from baton.media.limits import Limits
from baton.protocol.credentials import MIN_TOKEN_LENGTH
from baton.protocol.model import KvType
from baton.protocol.workers import BackendName, Role

# With fewer tokens in a step, a GPU prefills at a fraction of its speed.
GPU_STEP_TOKENS = 2048
MAX_MODELS = 64
# The setting that sizes each pool, in the order of the stages.
POOL_SIZES: dict[Role, str] = {
    "encode": "encode",
    "prefill": "prefill",
    "both": "workers",
    "decode": "decode",
}
_BROKERS = ("nats", "tls")
_KV_TYPES: dict[str, KvType] = {"auto": "bfloat16", "bfloat16": "bfloat16", "int8": "int8"}


@dataclass(frozen=True)
class Settings(JoinGroup, SharedGroups, ServeGroups):
    """Make one from a user's input with `options.read_settings`, which checks more."""

    model: str
    vllm_args: tuple[str, ...] = field(default=(), repr=False)  # the arguments after `--`
    # The format that the model's files must be in, if `--quantization` named one as vLLM's does.
    quant_method: str | None = field(default=None, repr=False)
    # The names of the settings that the user gave, even if with the default value.
    given: frozenset[str] = field(default=frozenset(), repr=False, compare=False)
    # The server's models after this one. `each_model` gives them the server's settings.
    more_models: "tuple[Settings, ...]" = field(default=(), repr=False)

    def __post_init__(self) -> None:
        for role in ("prefill", "decode"):
            if sizes := self.slices(role):
                object.__setattr__(self, role, len(sizes))
        object.__setattr__(self, "host", _plain_host(self.host))
        if self.advertise_host:
            object.__setattr__(self, "advertise_host", _plain_host(self.advertise_host))
        if len(self.roles) > MAX_WORKERS or (self.join and not self.roles):
            raise SetupError(f"the pools must add up to 1 to {MAX_WORKERS} workers")
        if self.transfer == "shm" and sys.platform != "linux":
            raise SetupError("--transfer shm needs Linux; use tcp")
        if self.workers_per_gpu and self.launcher == "ray":
            raise SetupError("--workers-per-gpu cannot go with Ray, which assigns whole GPUs")
        if any(not key or key != key.strip() for key in self.api_key):
            raise SetupError("an API key may not be empty, or start or end with a space")
        if "" in (self.ssl_certfile, self.ssl_keyfile):  # as from an unset shell variable
            raise SetupError("--ssl-certfile and --ssl-keyfile may not be empty")
        if (self.ssl_keyfile or self.ssl_ciphers) and not self.ssl_certfile:
            raise SetupError("--ssl-keyfile and --ssl-ciphers need --ssl-certfile")
        if (self.kv_events_replay or self.kv_events_topic) and not self.kv_events:
            raise SetupError("--kv-events-replay and --kv-events-topic need --kv-events")
        for host in self.allowed_media_domains:
            if host != "*" and not _is_host(_plain_host(host.strip())):
                raise SetupError(
                    "--allowed-media-domains takes whole host names or addresses, with no scheme "
                    f"or port, and '*' for every public host; not {host!r}"
                )
        if self.engine != "vllm" and self.kv_cache_dtype not in _KV_TYPES:
            raise SetupError(
                f"--kv-cache-dtype takes auto, bfloat16 or int8, not {self.kv_cache_dtype!r}; "
                "for 8-bit KV, use int8"
            )
        if self.asks_for_drafts and self.speculate is False:
            raise SetupError("--draft-model cannot go with --no-speculate")
        if "kv_cache_gb" in self.given and not self.kv_cache_dir:
            raise SetupError("--kv-cache-gb needs --kv-cache-dir")
        if self.draft_revision and not self.separate_draft_model:
            raise SetupError("--draft-revision needs a --draft-model that is on the hub")
        self._check_cluster()
        _check_url("--url", self.url, ("http", "https"))
        _check_url("--otlp-traces-endpoint", self.otlp_traces_endpoint, ("http", "https", "grpc"))
        # Each of these properties parses a setting, and raises if it is malformed.
        _ = self.limits_on_media, self.fewest_workers, self.worker_range, self.data_port_range
        self._check_models()

    def each_model(self) -> "list[Settings]":
        """Complete settings for each of the server's models, in order."""
        shared = {name: getattr(self, name) for name in SERVER_SETTINGS}
        given = self.given & SERVER_SETTINGS
        others = [replace(each, **shared, given=each.given | given) for each in self.more_models]
        return [replace(self, more_models=()), *others]

    def _check_models(self) -> None:
        models = [self, *self.more_models]
        if len(models) > MAX_MODELS:
            raise SetupError(f"a server takes up to {MAX_MODELS} models")
        names = Counter(name for each in models for name in set(each.model_names))
        adapters = Counter(module.name for each in models for module in each.lora_modules)
        for name, count in (names + adapters).items():
            if count > 1:
                advice = (
                    "rename the adapter" if name in adapters else "give one a served-model-name"
                )
                raise SetupError(f"two models or adapters have the name {name!r}; {advice}")
        single = {
            "--engine vllm": self.engine == "vllm",
            "--launcher ray": self.launcher == "ray",
            "--cluster": self.cluster,
        }
        for flag in filter(single.get, single) if self.more_models else ():
            raise SetupError(f"{flag} cannot go with several models; start a server for each")
        most = [max(len(m.roles), m.encode + (m.worker_range or (0, 0))[1]) for m in models]
        self.check_data_ports(sum(most))

    def asked_backend(self, role: Role) -> BackendName | None:
        pools = {"prefill": self.prefill_backend, "decode": self.decode_backend}
        return pools.get(role) or self.backend

    @property
    def kv_type(self) -> KvType:
        """For Baton's own engine. vLLM servers get --kv-cache-dtype as it was given."""
        return _KV_TYPES.get(self.kv_cache_dtype, "bfloat16")

    @property
    def separate_draft_model(self) -> str | None:
        return None if self.draft_model in ("mtp", "none") else self.draft_model

    @property
    def wants_draft_head(self) -> bool:
        return self.draft_model in (None, "mtp")

    @property
    def asks_for_drafts(self) -> bool:
        return bool(self.speculate) or self.draft_model not in (None, "none")

    @property
    def asks_for_torch(self) -> bool:
        return "torch" in (self.backend, self.prefill_backend, self.decode_backend)

    def slices(self, role: Role) -> tuple[int, ...]:
        """The number of ranks of each of a pool's first workers. Empty if none were given."""
        text = {"prefill": self.prefill_slices, "decode": self.decode_slices}.get(role)
        return () if text is None else read_slices(role, text, getattr(self, role))

    def initial_shapes(self, default_ranks: Callable[[Role], int]) -> list[WorkerShape]:
        """The role and size of each worker that is started at launch."""
        return [
            WorkerShape(role, ranks)
            for role, count in Counter(self.roles).items()
            for ranks in self.slices(role) or [default_ranks(role)] * count
        ]

    def _check_cluster(self) -> None:
        _check_url("--join", self.join, ("http", "https", *_BROKERS))
        _check_url("--cluster", self.cluster, _BROKERS)
        if self.ca_file and urlsplit(self.join or "").scheme != "https":
            raise SetupError("--ca-file needs --join https://HOST:PORT")
        if self.cluster_token is not None and len(self.cluster_token) < MIN_TOKEN_LENGTH:
            raise SetupError(
                f"the cluster token needs at least {MIN_TOKEN_LENGTH} characters; "
                "`openssl rand -hex 16` makes a good one"
            )
        if self.advertise_host and not _can_be_advertised(self.advertise_host):
            raise SetupError(
                "--advertise-host takes a name or an IP address at which other hosts can reach "
                "this one, with no port"
            )
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", self.namespace):
            raise SetupError("--namespace takes 1 to 64 letters, digits, _ or -")
        if not self.broker and (self.prefill_queue or self.nats_options):
            raise SetupError("--prefill-queue and --nats-options need --cluster nats://HOST:PORT")

    @property
    def broker(self) -> str | None:
        url = self.join or self.cluster
        return url if url and urlsplit(url).scheme in _BROKERS else None

    @property
    def fewest_workers(self) -> dict[str, int]:
        """--min-workers, by role. A bare number is under the key `any`."""
        fewest = {}
        for part in str(self.min_workers).split(","):
            found = re.fullmatch(r"(?:(encode|prefill|decode|both)[=:])?(\d{1,6})", part.strip())
            if not found:
                raise SetupError("--min-workers takes a number, or a list: prefill=1,decode=2")
            fewest[found[1] or "any"] = int(found[2])
        return fewest

    @property
    def worker_range(self) -> tuple[int, int] | None:
        """The fewest and the most workers that --autoscale allows."""
        if self.autoscale is None:
            return None
        found = re.fullmatch(r"(\d{1,6}):(\d{1,6})", self.autoscale)
        if not found or not 1 <= int(found[1]) <= int(found[2]) <= MAX_WORKERS:
            raise SetupError(f"--autoscale takes MIN:MAX, from 1 to {MAX_WORKERS}, such as 2:8")
        return int(found[1]), int(found[2])

    @property
    def data_port_range(self) -> tuple[int, int] | None:
        """The first and last port that --data-ports allows."""
        if self.data_ports is None:
            return None
        found = re.fullmatch(r"(\d{1,5})(?:[-:](\d{1,5}))?", self.data_ports)
        if not found or not 1 <= int(found[1]) <= int(found[2] or found[1]) <= 65535:
            raise SetupError("--data-ports takes FIRST-LAST, such as 9100-9115")
        return int(found[1]), int(found[2] or found[1])

    def check_data_ports(self, workers: int) -> None:
        """Raises if --data-ports has too few ports. Under Ray, workers may not share a host."""
        if (ports := self.data_port_range) and self.launcher != "ray" and self.transfer != "shm":
            count = ports[1] - ports[0] + 1
            if count < workers:
                raise SetupError(
                    f"--data-ports {self.data_ports} has {count} port(s), and {workers} workers "
                    "need one each; give a wider range"
                )

    @property
    def limits_on_media(self) -> Limits:
        names = Limits.__struct_fields__
        if unknown := self.media_limits.keys() - names:
            raise SetupError(f"--media-limits takes {', '.join(names)}, not {min(unknown)}")
        items = max(Limits().items, sum(self.limit_mm_per_prompt.values()))
        try:
            return msgspec.convert({"items": items} | self.media_limits, Limits, strict=False)
        except msgspec.ValidationError as error:
            raise SetupError(f"--media-limits: {error}") from None

    def step_tokens_or(self, default: int) -> int:
        is_given = "step_tokens" in self.given or self.step_tokens != Settings.step_tokens
        return self.step_tokens if is_given else default

    @property
    def gpu_step_tokens(self) -> int:
        return self.step_tokens_or(GPU_STEP_TOKENS)

    @property
    def model_names(self) -> tuple[str, ...]:
        return self.served_model_name or (self.model,)

    @property
    def local_folder(self) -> str | None:
        """The absolute path of the model's folder or GGUF file, unless it is a hub id."""
        path = Path(self.model).expanduser()
        return str(path.absolute()) if path.exists() else None

    @property
    def ttft_seconds(self) -> float | None:
        return self.ttft_target and self.ttft_target / 1000

    @property
    def gap_seconds(self) -> float | None:
        return self.gap_target and self.gap_target / 1000

    @property
    def log_requests(self) -> bool:
        return self.enable_log_requests or self.log_format == "json"

    @property
    def roles(self) -> list[Role]:
        """The role of each worker that is started at launch. Leftover cores go to the first."""
        sizes = {role: getattr(self, name) for role, name in POOL_SIZES.items()}
        if self.workers is None:
            sizes["both"] = int(not self.prefill and not self.decode)
        return list(Counter(sizes).elements())


def _plain_host(host: str) -> str:
    """Gives an IPv6 address in its shortest form, without brackets. Other hosts are unchanged."""
    with contextlib.suppress(ValueError):
        return str(ipaddress.IPv6Address(host.removeprefix("[").removesuffix("]")))
    return host


def _is_host(text: str) -> bool:
    with contextlib.suppress(ValueError):
        ipaddress.IPv6Address(text)
        return True
    return bool(re.fullmatch(r"[\w.-]+", text))


def _can_be_advertised(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return _is_host(host)
    # An IPv6 link-local address needs the name of an interface, which differs from host to host.
    return not (address.is_unspecified or (address.version == 6 and address.is_link_local))


def _check_url(name: str, url: str | None, schemes: tuple[str, ...]) -> None:
    """The message leaves the URL out, since it may hold a password."""
    try:
        parts = urlsplit(url or "")
        if url is None or (parts.scheme in schemes and parts.hostname and parts.port != 0):
            return
    except ValueError:
        pass
    advice = "; an IPv6 address goes in brackets" * ((url or "").rpartition("@")[2].count(":") > 2)
    raise SetupError(f"{name} takes {' or '.join(f'{s}://HOST:PORT' for s in schemes)}{advice}")
