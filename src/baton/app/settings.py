"""What an operator can choose. docs/serving.md describes each setting."""

import os
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from baton.media.limits import Limits
from baton.protocol.errors import SetupError
from baton.protocol.media import Modality
from baton.protocol.model import Quantization
from baton.protocol.workers import LogFormat, Role, RouterName, Split, Transfer
from baton.text.dialect import CallFormat, ReasoningFormat

MAX_WORKERS = 256

LauncherName = Literal["process", "thread"]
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
    enable_log_requests: bool = False
    log_format: LogFormat = "text"
    kv_events: str | None = None
    kv_events_replay: str | None = None
    kv_events_topic: str = ""
    host: str = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535)] = 8000
    workers: _Pool | None = None
    encode: _Pool = 0
    prefill: _Pool = 0
    decode: _Pool = 0
    launcher: LauncherName = "process"
    router: RouterName = "kv"
    split: Split = "auto"
    ttft_target: _Time | None = None  # in ms
    gap_target: _Time | None = None  # in ms
    worker_timeout: Annotated[float, Meta(ge=0.1, le=1e9)] = 5.0
    shutdown_timeout: Annotated[float, Meta(ge=0, le=1e9)] = 25.0
    lend_cores: bool = True
    transfer: Transfer = "shm" if sys.platform == "linux" else "tcp"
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

    def __post_init__(self) -> None:
        if not 0 < len(self.roles) - self.encode <= MAX_WORKERS:
            raise SetupError(f"--workers, --prefill and --decode must add up to 1 to {MAX_WORKERS}")
        if len(self.roles) > MAX_WORKERS:
            raise SetupError(f"--encode and the other pools may add up to {MAX_WORKERS} at most")
        if self.transfer == "shm" and sys.platform != "linux":
            raise SetupError("--transfer shm needs Linux; use tcp")
        if any(not key or key != key.strip() for key in self.api_key):
            raise SetupError("an API key may not be empty, or start or end with a space")
        if (self.kv_events_replay or self.kv_events_topic) and not self.kv_events:
            raise SetupError("--kv-events-replay and --kv-events-topic need --kv-events")
        _ = self.limits_on_media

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
