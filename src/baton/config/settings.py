"""What an operator can choose. docs/serving.md describes each setting."""

import contextlib
import ipaddress
import os
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

import msgspec
from msgspec import Meta

from baton.config import vllm_settings
from baton.config.slices import read_slices
from baton.errors import SetupError
from baton.media.limits import Limits
from baton.protocol.credentials import MIN_TOKEN_LENGTH
from baton.protocol.media import Modality
from baton.protocol.model import EngineName, Quantization
from baton.protocol.workers import BackendName, LogFormat, Role, RouterName, Split, Transfer
from baton.text.chat_format import CallFormat, ReasoningFormat

MAX_WORKERS = 256
# A GPU reads a prompt in steps of fewer tokens at a fraction of its speed.
GPU_STEP_TOKENS = 2048

LauncherName = Literal["process", "thread", "ray"]
PlacementName = Literal["strict", "fill", "span"]
_BROKERS = ("nats", "tls")
_Pool = Annotated[int, Meta(ge=0, le=MAX_WORKERS)]
_Count = Annotated[int, Meta(ge=1)]
_Time = Annotated[float, Meta(gt=0, le=1e9)]


def default_cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "baton"


@dataclass(frozen=True)
class Settings:
    model: str
    revision: str | None = None
    served_model_name: tuple[str, ...] = ()
    chat_template: str | None = None
    default_chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    generation_config: Literal["auto", "vllm"] = "auto"
    override_generation_config: dict[str, Any] = field(default_factory=dict)
    tool_call_parser: CallFormat = "auto"
    reasoning_parser: ReasoningFormat = "auto"
    allowed_media_domains: tuple[str, ...] = ()
    allowed_local_media_path: str | None = None
    limit_mm_per_prompt: dict[Modality, Annotated[int, Meta(ge=0)]] = field(default_factory=dict)
    media_limits: dict[str, Annotated[float, Meta(ge=0, le=1e15)]] = field(default_factory=dict)
    mm_processor_kwargs: dict[str, Any] = field(default_factory=dict)
    mm_processor_cache_gb: Annotated[float, Meta(ge=0, le=1e6)] = 0.5
    mm_processor_timeout: _Time = 120.0
    api_key: tuple[str, ...] = field(default=(), repr=False)
    allowed_origins: tuple[str, ...] = ()
    allowed_hosts: tuple[str, ...] = ()
    enable_log_requests: bool = False
    log_format: LogFormat = "text"
    otlp_traces_endpoint: str | None = field(default=None, repr=False)
    kv_events: str | None = None
    kv_events_replay: str | None = None
    kv_events_topic: str = ""
    host: str = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535)] = 8000
    workers: _Pool | None = None
    encode: _Pool = 0
    prefill: _Pool = 0
    decode: _Pool = 0
    prefill_slices: str | None = None
    decode_slices: str | None = None
    backend: BackendName | None = None
    prefill_backend: BackendName | None = None
    decode_backend: BackendName | None = None
    allow_mixed: bool = False
    gpu_memory_utilization: Annotated[float, Meta(gt=0, le=1)] = 0.9
    engine: EngineName = "baton"
    vllm_command: str = "vllm"
    vllm_args: tuple[str, ...] = field(default=(), repr=False)
    encode_args: str = field(default="", repr=False)
    prefill_args: str = field(default="", repr=False)
    decode_args: str = field(default="", repr=False)
    encoder_cache_dir: str | None = None
    passthrough: bool = False
    url: str | None = field(default=None, repr=False)  # only for `baton worker`, as is the next
    vllm_events: str | None = None
    launcher: LauncherName = "process"
    placement: PlacementName = "strict"
    worker_cpus: _Count | None = None
    worker_gpus: Annotated[int, Meta(ge=0)] = 0
    autoscale: str | None = None
    join: str | None = field(default=None, repr=False)  # only for `baton worker`
    cluster: str | None = field(default=None, repr=False)
    namespace: str = "default"
    nats_options: dict[str, Any] = field(default_factory=dict, repr=False)
    prefill_queue: bool = False
    cluster_token: str | None = field(default=None, repr=False)
    cluster_port: Annotated[int, Meta(ge=0, le=65535)] = 0
    data_ports: str | None = None
    advertise_host: str | None = None
    min_workers: str | int = 0
    api_server_count: Annotated[int, Meta(ge=1, le=64)] = 1
    router: RouterName = "kv"
    split: Split = "auto"
    ttft_target: _Time | None = None  # in ms
    gap_target: _Time | None = None  # in ms
    worker_timeout: Annotated[float, Meta(ge=0.1, le=1e9)] = 5.0
    shutdown_timeout: Annotated[float, Meta(ge=0, le=1e9)] = 25.0
    lend_cores: bool = True
    transfer: Transfer | None = None
    quantization: Quantization = "none"
    step_tokens: _Count = 256
    kv_tokens: _Count | None = None
    max_model_len: Annotated[int, Meta(ge=2)] | None = None
    max_num_seqs: _Count = 256
    max_num_queued_reqs: _Count = 1024
    max_num_queued_tokens: _Count = 1 << 21
    max_queue_seconds: _Time | None = 600.0
    mm_cache_gb: Annotated[float, Meta(gt=0, le=1e6)] = 0.5
    cpus: str | None = None
    cache_dir: Path = field(default_factory=default_cache_dir)
    # The names of those that were spelt out, even if with the default's value.
    given: frozenset[str] = field(default=frozenset(), repr=False, compare=False)

    def __post_init__(self) -> None:
        self._take_pools_from_slices()
        object.__setattr__(self, "host", _plain_host(self.host))
        if self.advertise_host:
            object.__setattr__(self, "advertise_host", _plain_host(self.advertise_host))
        if len(self.roles) > MAX_WORKERS or (self.join and not self.roles):
            raise SetupError(f"the pools must add up to 1 to {MAX_WORKERS} workers")
        if self.transfer == "shm" and sys.platform != "linux":
            raise SetupError("--transfer shm needs Linux; use tcp")
        if any(not key or key != key.strip() for key in self.api_key):
            raise SetupError("an API key may not be empty, or start or end with a space")
        if (self.kv_events_replay or self.kv_events_topic) and not self.kv_events:
            raise SetupError("--kv-events-replay and --kv-events-topic need --kv-events")
        for host in self.allowed_media_domains:
            if host != "*" and not _is_host(_plain_host(host.strip())):
                raise SetupError(
                    "--allowed-media-domains takes whole host names or addresses, with no scheme "
                    f"or port, and '*' for every public host; not {host!r}"
                )
        self._check_cluster()
        _check_url("--url", self.url, ("http", "https"))
        _check_url("--otlp-traces-endpoint", self.otlp_traces_endpoint, ("http", "https", "grpc"))
        vllm_settings.check(self)
        _ = self.limits_on_media, self.fewest_workers, self.worker_range, self.data_port_range
        self.check_data_ports(max(len(self.roles), self.encode + (self.worker_range or (0, 0))[1]))

    def _take_pools_from_slices(self) -> None:
        for role in ("prefill", "decode"):
            if sizes := self.slices(role):
                object.__setattr__(self, role, len(sizes))

    def asked_backend(self, role: Role) -> BackendName | None:
        pools = {"prefill": self.prefill_backend, "decode": self.decode_backend}
        return pools.get(role) or self.backend

    @property
    def asks_for_torch(self) -> bool:
        return "torch" in (self.backend, self.prefill_backend, self.decode_backend)

    def slices(self, role: Role) -> tuple[int, ...]:
        """The size of each of a pool's first workers, if they were given."""
        if role == "prefill" and self.prefill_slices is not None:
            return read_slices(role, self.prefill_slices, self.prefill)
        if role == "decode" and self.decode_slices is not None:
            return read_slices(role, self.decode_slices, self.decode)
        return ()

    def _check_cluster(self) -> None:
        _check_url("--join", self.join, ("http", "https", *_BROKERS))
        _check_url("--cluster", self.cluster, _BROKERS)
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
        """By role, or under `any`."""
        fewest = {}
        for part in str(self.min_workers).split(","):
            found = re.fullmatch(r"(?:(encode|prefill|decode|both)[=:])?(\d{1,6})", part.strip())
            if not found:
                raise SetupError("--min-workers takes a number, or a list: prefill=1,decode=2")
            fewest[found[1] or "any"] = int(found[2])
        return fewest

    @property
    def worker_range(self) -> tuple[int, int] | None:
        """What --autoscale allows."""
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
        """Raises if so many workers would not each find a port. Ray's may be on several hosts."""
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

    @property
    def gpu_step_tokens(self) -> int:
        is_given = "step_tokens" in self.given or self.step_tokens != Settings.step_tokens
        return self.step_tokens if is_given else GPU_STEP_TOKENS

    @property
    def model_names(self) -> tuple[str, ...]:
        return self.served_model_name or (self.model,)

    @property
    def local_folder(self) -> str | None:
        """The model's absolute path, unless it is a hub id."""
        path = Path(self.model).expanduser()
        return str(path.absolute()) if path.is_dir() else None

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
        """In the order of the stages. The first workers get any cores that are left over."""
        both = int(not self.prefill and not self.decode) if self.workers is None else self.workers
        pools: dict[Role, int] = {
            "encode": self.encode,
            "prefill": self.prefill,
            "both": both,
            "decode": self.decode,
        }
        return [role for role, count in pools.items() for _ in range(count)]


def _plain_host(host: str) -> str:
    """An IPv6 address loses its brackets, and gets its shortest spelling."""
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
