"""Every setting, declared once: its type, limits, default and help.

The flags of `baton serve` and `baton worker`, the `BATON_*` variables, the keys of a `--config`
file and the keywords of `LLM` all come from these fields. To add a setting, add a field to a group.

In `--help`, a group's docstring is the heading, and the string under a field describes the flag.
A string in `Annotated` is the placeholder shown for the flag's value.
"""

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta

from baton.config.adapters import LoraModule
from baton.model_files import default_cache_dir
from baton.protocol.adapters import DEFAULT_MAX_LORAS
from baton.protocol.media import Modality
from baton.protocol.model import EngineName, Quantization
from baton.protocol.parsers import CallFormat, ReasoningFormat
from baton.protocol.workers import BackendName, LogFormat, RouterName, Split, Transfer

MAX_WORKERS = 256

_PoolSize = Annotated[int, Meta(ge=0, le=MAX_WORKERS)]
_Port = Annotated[int, Meta(ge=0, le=65535)]
_Count = Annotated[int, Meta(ge=1)]
_Time = Annotated[float, Meta(gt=0, le=1e9)]


@dataclass(frozen=True, kw_only=True)
class ModelGroup:
    """Model"""

    revision: str | None = None
    """A branch, tag or commit on the hub."""
    served_model_name: Annotated[tuple[str, ...], "NAME..."] = ()
    """The model's names in the API. Default: MODEL."""


@dataclass(frozen=True, kw_only=True)
class ChatGroup:
    """Chat and sampling"""

    chat_template: str | None = None
    """A Jinja file or text. Default: the model's."""
    default_chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    """Variables for the template. A request can override them."""
    tool_call_parser: Annotated[CallFormat, "NAME"] = "auto"
    """auto learns it from the template. vLLM's names are accepted."""
    reasoning_parser: Annotated[ReasoningFormat, "NAME"] = "auto"
    """auto, think or none."""
    generation_config: Annotated[Literal["auto", "vllm"], "NAME"] = "auto"
    """Sampling defaults: auto is the model's, vllm is neutral."""
    override_generation_config: dict[str, Any] = field(default_factory=dict)
    """Sampling defaults that override --generation-config."""
    lora_modules: Annotated[tuple[LoraModule, ...], "NAME=PATH..."] = ()
    """LoRA adapters. A request picks one by giving its name as the model."""


@dataclass(frozen=True, kw_only=True)
class HttpGroup:
    """HTTP"""

    host: Annotated[str, "HOST"] = "127.0.0.1"
    """The address to listen on."""
    port: _Port = 8000
    """0 picks a free one."""
    api_key: Annotated[tuple[str, ...], "KEY..."] = field(default=(), repr=False)
    """Clients must send one of these. Default: $BATON_API_KEY."""
    allowed_origins: Annotated[tuple[str, ...], "ORIGIN..."] = ()
    """Sites whose pages may call the server (CORS)."""
    allowed_hosts: Annotated[tuple[str, ...], "HOST..."] = ()
    """Host names that a reverse proxy passes on. Needed only without --api-key."""
    api_server_count: Annotated[int, Meta(ge=1, le=64)] = 1
    """Frontend processes that share the port."""
    state_dir: Annotated[Path, "FOLDER"] | None = None
    """Keep stored responses here, across restarts. Default: in memory."""
    response_store_gb: Annotated[float, Meta(gt=0, le=1e6), "GIB"] = 0.25
    """Room for stored responses. Beyond it, the user who has the most loses their oldest."""
    response_store_days: Annotated[float, Meta(gt=0, le=1e5), "DAYS"] = 30.0
    """How long a stored response is kept after its last use."""
    ssl_certfile: Annotated[str, "FILE"] | None = None
    """Serve HTTPS with this PEM certificate, followed by its chain."""
    ssl_keyfile: Annotated[str, "FILE"] | None = None
    """Its private key, unencrypted. Default: the one in --ssl-certfile."""
    ssl_ciphers: Annotated[str, "LIST"] | None = None
    """The ciphers for TLS 1.2, as OpenSSL spells them. Default: Python's."""


@dataclass(frozen=True, kw_only=True)
class JoinGroup:
    """Joining a frontend"""

    join: Annotated[str, "URL"] | None = field(default=None, repr=False)
    """A frontend's http:// or https:// address, or a broker's nats://."""
    ca_file: Annotated[str, "FILE"] | None = None
    """Who may sign an https:// frontend's certificate. Default: the system's authorities."""
    url: Annotated[str, "ADDRESS"] | None = field(default=None, repr=False)
    """Adopt the vLLM server that is running at this address."""
    vllm_events: Annotated[str, "ENDPOINT[,REPLAY]"] | None = None
    """Where the adopted server publishes KV events."""


@dataclass(frozen=True, kw_only=True)
class PoolsGroup:
    """Workers"""

    workers: _PoolSize | None = None
    """Workers that both prefill and decode. Default: 1 if no pool is given."""
    encode: _PoolSize = 0
    """Workers that encode media."""
    prefill: _PoolSize = 0
    """Workers that read prompts."""
    decode: _PoolSize = 0
    """Workers that write answers."""
    worker_timeout: Annotated[float, Meta(ge=0.1, le=1e9), "SECONDS"] = 5.0
    """A frozen or stuck worker is replaced within this time."""
    shutdown_timeout: Annotated[float, Meta(ge=0, le=1e9), "SECONDS"] = 25.0
    """How long requests may go on after SIGTERM."""
    transfer: Transfer | None = None
    """How KV pages move. Default: shm or CUDA IPC on one host, else tcp."""


@dataclass(frozen=True, kw_only=True)
class EngineGroup:
    """Each worker"""

    quantization: Annotated[Quantization, "NAME"] = "none"
    """int8 or int4 shrinks 16-bit weights at load, and changes answers."""
    kv_cache_dtype: Annotated[str, "NAME"] = "auto"
    """auto is bfloat16. int8 nearly halves KV and hand-offs."""
    step_tokens: Annotated[_Count, "N"] = 256
    """Tokens in a step. Default: 256; 2048 on a GPU."""
    kv_tokens: Annotated[_Count, "N"] | None = None
    """KV capacity. Default: from free memory."""
    max_model_len: Annotated[int, Meta(ge=2), "N"] | None = None
    """Longest prompt plus answer. Default: the model's."""
    max_num_seqs: _Count = 256
    """Sequences that run at once."""
    gap_target: Annotated[_Time, "MS"] | None = None
    """The longest gap that prompts may cause in streams. Default: 80, or 2.5 steps."""
    speculate: bool | None = None
    """Check guesses at the next tokens. Default: wherever that cannot change answers."""
    draft_model: Annotated[str, "MODEL"] | None = None
    """A small model to make guesses, or none. Default: the model's mtp head, if any."""
    draft_revision: Annotated[str, "REVISION"] | None = None
    """Its branch, tag or commit on the hub."""
    max_loras: Annotated[int, Meta(ge=1, le=1024)] = DEFAULT_MAX_LORAS
    """Adapters that a worker holds at once."""
    mm_cache_gb: Annotated[float, Meta(gt=0, le=1e6), "GIB"] = 0.5
    """Each encoding worker's cache of embeddings."""
    language_model_only: bool = False
    """Serve only the text of Gemma 3 or Qwen3.5."""
    cpus: Annotated[str, "LIST"] | None = None
    """CPUs for the workers to share, such as 0-3,8. Default: all allowed."""
    lend_cores: bool = True
    """Let a worker use the cores of idle workers."""
    cache_dir: Path = field(default_factory=default_cache_dir)
    """Where packed weights are kept. Default: ~/.cache/baton."""


@dataclass(frozen=True, kw_only=True)
class TierGroup:
    """KV on disk and in host memory"""

    kv_cache_dir: Annotated[Path, "FOLDER"] | None = None
    """Keep KV in this folder, for all workers and across restarts. Default: off."""
    kv_cache_gb: Annotated[float, Meta(gt=0, le=1e6), "GIB"] = 10.0
    """The most that the folder may hold."""
    kv_offloading_size: Annotated[float, Meta(ge=0, le=1e6), "GIB"] | None = None
    """Host memory in which each torch worker keeps more KV. Default: off."""


@dataclass(frozen=True, kw_only=True)
class BackendGroup:
    """Back ends, GPUs and slices"""

    backend: BackendName | None = None
    """torch uses GPUs. Default: native, if it can run the model."""
    prefill_backend: BackendName | None = None
    """For the prefill pool. Default: --backend."""
    decode_backend: BackendName | None = None
    """For the decode pool. Default: --backend."""
    allow_mixed: bool = False
    """Accept workers whose arithmetic differs, as on CPUs and GPUs."""
    gpu_memory_utilization: Annotated[float, Meta(gt=0, le=1)] = 0.9
    """The share of a GPU's memory that its workers fill."""
    workers_per_gpu: Annotated[int, Meta(ge=1, le=MAX_WORKERS), "N"] | None = None
    """How many workers may share a GPU. Default: as few as the pools need."""
    prefill_slices: Annotated[str, "SIZES"] | None = None
    """How many devices each prefill worker has, such as 2,2."""
    decode_slices: Annotated[str, "SIZES"] | None = None
    """How many devices each decode worker has, such as 4."""


@dataclass(frozen=True, kw_only=True)
class VllmGroup:
    """vLLM servers as workers"""

    engine: EngineName = "baton"
    """What runs the model. Arguments after -- go to every vLLM server."""
    vllm_command: Annotated[str, "WORDS"] = "vllm"
    """Runs vLLM, without a shell. Baton appends `serve MODEL`."""
    encode_args: Annotated[str, "WORDS"] = field(default="", repr=False)
    """More arguments for the encode servers."""
    prefill_args: Annotated[str, "WORDS"] = field(default="", repr=False)
    """More arguments for the prefill servers."""
    decode_args: Annotated[str, "WORDS"] = field(default="", repr=False)
    """More arguments for the decode servers."""
    encoder_cache_dir: Annotated[str, "FOLDER"] | None = None
    """Where encoders leave embeddings. Default: a temporary folder."""
    passthrough: bool = False
    """Forward requests to vLLM's own templates, parsers and adapters."""


@dataclass(frozen=True, kw_only=True)
class ClusterGroup:
    """Several hosts"""

    cluster_token: str | None = field(default=None, repr=False)
    """A secret, the same on every host. Default: $BATON_CLUSTER_TOKEN."""
    data_ports: Annotated[str, "FIRST-LAST"] | None = None
    """Each worker listens on one of these. Default: any."""
    advertise_host: Annotated[str, "HOST"] | None = None
    """Where other hosts reach this one."""
    namespace: Annotated[str, "NAME"] = "default"
    """Keeps clusters that share a broker apart."""
    nats_options: dict[str, Any] = field(default_factory=dict, repr=False)
    """Credentials and TLS files for the broker."""


@dataclass(frozen=True, kw_only=True)
class LaunchGroup:
    """Starting and finding workers"""

    launcher: Literal["process", "thread", "ray"] = "process"
    """What a worker runs as."""
    autoscale: Annotated[str, "MIN:MAX"] | None = None
    """Change the workers' roles and number with the load."""
    placement: Literal["strict", "fill", "span"] = "strict"
    """With Ray: how workers are spread over nodes."""
    worker_cpus: _Count | None = None
    """With Ray: CPUs for each worker."""
    worker_gpus: Annotated[int, Meta(ge=0)] = 0
    """With Ray: GPUs for each worker. Default: as many as it needs."""
    cluster_port: _Port = 0
    """The control port that workers connect to. Default: any."""
    min_workers: Annotated[str | int, "COUNTS"] = 0
    """Workers to wait for before being ready: 3, or prefill=1,decode=2."""
    cluster: Annotated[str, "URL"] | None = field(default=None, repr=False)
    """A NATS broker, to share workers through."""
    prefill_queue: bool = False
    """Idle workers pull prefill jobs from the broker."""


@dataclass(frozen=True, kw_only=True)
class MediaGroup:
    """Images, video and audio"""

    allowed_media_domains: Annotated[tuple[str, ...], "HOST..."] = ()
    """Fetch only from these hosts. * adds all public ones."""
    allowed_local_media_path: Annotated[str, "FOLDER"] | None = None
    """The folder that file:// URLs may read."""
    limit_mm_per_prompt: dict[Modality, Annotated[int, Meta(ge=0)]] = field(default_factory=dict)
    """The most items in a request, such as {"image": 4}."""
    media_limits: dict[str, Annotated[float, Meta(ge=0, le=1e15)]] = field(default_factory=dict)
    """Limits on items, bytes, pixels, frames, seconds and more."""
    mm_processor_kwargs: dict[str, Any] = field(default_factory=dict)
    """Options for the processor. A request can override them."""
    mm_processor_timeout: Annotated[_Time, "SECONDS"] = 120.0
    """An item that takes longer to decode is refused."""
    mm_processor_cache_gb: Annotated[float, Meta(ge=0, le=1e6), "GIB"] = 0.5
    """The frontend's cache of processed items."""


@dataclass(frozen=True, kw_only=True)
class RoutingGroup:
    """Routing and overload"""

    router: RouterName = "kv"
    """How a worker is chosen within a pool."""
    split: Split = "auto"
    """When to hand off from prefill to decode."""
    ttft_target: Annotated[_Time, "MS"] | None = None
    """The time to first token to stay within."""
    max_num_queued_reqs: _Count = 1024
    """Requests that may wait for a first token. More get a 429."""
    max_num_queued_tokens: _Count = 1 << 21
    """Prompt tokens that those requests may have in all."""
    max_queue_seconds: Annotated[_Time, "SECONDS"] | None = 600.0
    """A request that is predicted to wait longer gets a 429."""


@dataclass(frozen=True, kw_only=True)
class LogGroup:
    """Logs"""

    log_format: LogFormat = "text"
    """json also logs each request's hops, without its prompt."""
    enable_log_requests: bool = False
    """Log each request's hops and prompt."""


@dataclass(frozen=True, kw_only=True)
class TelemetryGroup:
    """Traces and KV events"""

    otlp_traces_endpoint: Annotated[str, "URL"] | None = field(default=None, repr=False)
    """Send OpenTelemetry traces to this collector."""
    kv_events: Annotated[str, "ENDPOINT"] | None = None
    """Publish cache events on ZeroMQ. A bare port is on loopback."""
    kv_events_replay: Annotated[str, "ENDPOINT"] | None = None
    """Where to replay the events, or none. Default: the next port."""
    kv_events_topic: str = ""
    """The events' topic. Default: empty."""


class SharedGroups(
    ModelGroup, PoolsGroup, EngineGroup, TierGroup, BackendGroup, VllmGroup, ClusterGroup, LogGroup
):
    """The settings that `baton serve` and `baton worker` both take."""


class ServeGroups(ChatGroup, HttpGroup, LaunchGroup, MediaGroup, RoutingGroup, TelemetryGroup):
    """The settings that only `baton serve` takes. `JoinGroup` has those of `baton worker` alone."""


# The settings of a whole server. Each of its models has the rest to itself.
SERVER_SETTINGS = frozenset(
    [
        *(
            each.name
            for group in (HttpGroup, JoinGroup, VllmGroup, ClusterGroup, LogGroup)
            for each in fields(group)
        ),
        *("vllm_args", "worker_timeout", "shutdown_timeout", "otlp_traces_endpoint"),
        *("cpus", "lend_cores", "cache_dir", "gpu_memory_utilization", "workers_per_gpu"),
        *("kv_cache_dir", "kv_cache_gb"),
        *("launcher", "placement", "worker_cpus", "worker_gpus"),
        *("cluster", "cluster_port", "prefill_queue"),
    ]
)
