"""`--launcher ray`: the frontend's request to Ray, and a worker's setup on the node that it gets.

On a node, this module is the worker's `__main__`.
"""

import logging
import os
import sys
from collections.abc import Callable
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from baton.addresses import ANY_IPV4, ANY_IPV6, zmq_endpoint
from baton.cluster.host import topology as host
from baton.cluster.host.devices import Devices, find_devices, wants_cpu
from baton.cluster.host.placement import place
from baton.cluster.membership import Membership
from baton.cluster.ray.launcher import RayLauncher
from baton.cluster.ray.messages import Job, Share, carried
from baton.config.network import own_address
from baton.config.settings import Settings
from baton.controller.plan import memory
from baton.controller.plan.backends import backend_of, check_platform
from baton.controller.plan.drafts import draft_bytes
from baton.controller.plan.plan import LaunchPlan
from baton.errors import SetupError
from baton.extras import find_nixl, require_extra
from baton.model_files import default_cache_dir
from baton.models.checkpoint import open_checkpoint
from baton.models.config import read_fingerprint
from baton.models.draft_head import find_head
from baton.models.hub import commit_of, find_folder
from baton.models.sizes import measure_weights
from baton.models.snapshot import Snapshot
from baton.protocol.cache_shape import CacheShape
from baton.protocol.joining import FrontendAddress
from baton.protocol.model import Fingerprint
from baton.protocol.workers import Placement, WorkerSpec
from baton.worker import main as child
from baton.worker.load import config_of, loads_tower_at_start

log = logging.getLogger("baton.controller.ray")  # on a node, __name__ is __main__
_snapshots: list[Snapshot] = []  # held for as long as the worker runs


class RayWorkerOptions(Struct, frozen=True):
    """What a node needs to complete a worker's spec. It is on a command line, so has no secret."""

    model: str
    revision: str | None
    snapshot: str  # the snapshot's name, which is the same on every node
    fingerprint: Fingerprint
    cache_dir: str | None  # None: the node's default
    kv_tokens: int | None
    max_length: int
    gpu_step_tokens: int
    wants_gpus: bool  # see EnginePlan for these two
    loads_weights: bool
    draft: tuple[str, str | None, str] | None = None  # the draft's model, revision and snapshot
    asks_for_drafts: bool = False


def ray_launcher(
    plan: LaunchPlan, membership: Membership, offer: Callable[[], FrontendAddress]
) -> RayLauncher:
    """`offer` opens the control port at --advertise-host. The caller runs the launcher."""
    settings, engine = plan.settings, plan.engine
    engine.check_ray()

    def listen(node_address: str) -> str:
        if settings.advertise_host:
            return offer().address
        bind = plan.network.bind
        if bind not in (ANY_IPV4, ANY_IPV6):
            bind = _bind_host(node_address)
        return zmq_endpoint(node_address, membership.listen(bind, settings.cluster_port))

    draft = engine.draft_model
    has_own_cache = settings.cache_dir != default_cache_dir()
    options = RayWorkerOptions(
        model=settings.local_folder or settings.model,
        # The commit that the frontend has, since a branch may move before a worker starts.
        revision=None if settings.local_folder else commit_of(engine.source),
        snapshot=engine.snapshot.name,
        fingerprint=engine.fingerprint,
        cache_dir=str(settings.cache_dir.absolute()) if has_own_cache else None,
        kv_tokens=settings.kv_tokens,
        max_length=plan.max_length,
        gpu_step_tokens=settings.gpu_step_tokens,
        wants_gpus=engine.wants_gpus,
        loads_weights=engine.loads_weights,
        draft=(draft.model, draft.revision, draft.snapshot.name) if draft else None,
        asks_for_drafts=settings.asks_for_drafts,
    )
    first = [shape.ranks for shape in plan.initial_shapes]
    count = settings.worker_range[1] if settings.worker_range else 2 * max(len(first), 1)
    most = first + list(islice(cycle(first or [1]), max(0, count - len(first))))
    job = Job(
        address=_ray_address(),
        # As with processes, more workers than cores may share them.
        local_cpus=max(_cores(plan.host.topology), 0 if settings.worker_cpus else sum(most)),
        strategy=settings.placement,
        cpus=settings.worker_cpus,
        gpus=settings.worker_gpus,
        uses_devices=engine.wants_gpus and not wants_cpu(os.environ),
        has_ranks=backend_of(settings, plan.config, "both") == "torch",
        most_slices=most,
        arguments=["-P", "-m", "baton.controller.ray", msgspec.json.encode(options).decode()],
        environment=carried(os.environ),
    )
    return RayLauncher(job, first, listen)


def _ray_address() -> str | None:
    address = os.environ.get("RAY_ADDRESS")
    if not address and (ray := sys.modules.get("ray")) and ray.is_initialized():
        address = ray.get_runtime_context().gcs_address  # the Ray that `LLM`'s caller has started
    if address and "://" in address:
        raise SetupError(
            "RAY_ADDRESS must be the head's HOST:PORT or auto, and not a URL: workers connect to "
            "the frontend, so run it on one of the cluster's nodes"
        )
    return None if address in ("", "local") else address


def _bind_host(node_address: str) -> str:
    return own_address(node_address) or (ANY_IPV6 if ":" in node_address else ANY_IPV4)


def _cores(topology: host.Topology) -> int:
    return sum(each.threads for each in place(topology, len(topology.nodes)))


def complete_spec(options: RayWorkerOptions, share: Share, spec: WorkerSpec) -> WorkerSpec:
    """Completes a spec on the worker's node. Ray only counts CPUs, so the worker is not pinned."""
    threads = min(share.cpus, _cores(host.read_topology(host.allowed_cpus())))
    found = _devices(share) if options.wants_gpus else Devices()
    platform, devices = found.platform, found.names
    spec = replace(
        spec,
        cache_dir=options.cache_dir or str(default_cache_dir()),
        placement=Placement(threads, platform=platform, devices=devices),
        bind_host=_bind_host(share.address),
        advertise_host=share.address,
    )
    if not options.loads_weights:
        return spec
    if spec.backend == "torch":
        require_extra("torch", "the torch back end")
        check_platform(found)
    if devices:
        spec = replace(spec, limits=replace(spec.limits, step_tokens=options.gpu_step_tokens))
    elif spec.backend == "torch" and not options.asks_for_drafts:  # its bits depend on the batch
        spec = replace(spec, limits=replace(spec.limits, speculate=False), draft_head=False)
    if spec.transfer == "nixl":
        find_nixl()
    if loads_tower_at_start(spec, options.fingerprint.config):
        require_extra("multimodal", "this model")
    folder = _open_snapshot(options, spec)
    if options.draft and spec.role != "encode":
        spec = replace(spec, draft_folder=str(_open_draft(*options.draft, Path(spec.cache_dir))))
    if spec.role == "encode" or not options.fingerprint.config.causal:
        return replace(spec, folder=str(folder), limits=replace(spec.limits, pages=0))
    pages = _pages(options, share, spec, folder)
    if (
        0
        < (capacity := CacheShape(options.fingerprint.config).capacity(pages))
        < options.max_length
    ):
        log.warning("its KV pool limits the context to %d tokens", capacity)
    return replace(spec, folder=str(folder), limits=replace(spec.limits, pages=pages))


def _open_snapshot(options: RayWorkerOptions, spec: WorkerSpec) -> Path:
    """The node's first worker takes the snapshot, and later ones use it."""
    _snapshots.append(snapshot := Snapshot(Path(spec.cache_dir), options.snapshot))
    if not snapshot.is_filled:
        source = find_folder(options.model, options.revision, cache_dir=Path(spec.cache_dir))
        on_cpu = spec.backend == "torch" and not spec.placement.devices
        tower = bool(spec.limits.embedding_blocks)  # there are none if only text is served
        writable = not options.revision
        snapshot.fill(source, weights=True, writable=writable, copy_all=on_cpu, tower=tower)
        found = read_fingerprint(
            snapshot.folder, config_of(spec, snapshot.folder), spec.quantization
        )
        if reason := found.mismatch(options.fingerprint):
            snapshot.close()  # so that the next try looks at the folder again
            raise SetupError(f"{source} on this node cannot be served: {reason}")
    return snapshot.folder


def _open_draft(model: str, revision: str | None, name: str, cache_dir: Path) -> Path:
    _snapshots.append(snapshot := Snapshot(cache_dir, name))
    if not snapshot.is_filled:
        source = find_folder(model, revision, cache_dir=cache_dir)
        snapshot.fill(source, weights=True, writable=not revision, tower=False)
    return snapshot.folder


def _devices(share: Share) -> Devices:
    found = find_devices(os.environ) if share.devices else Devices()
    if len(found.names) != share.devices:
        raise SetupError(
            f"Ray gave it {share.devices} device(s), but it sees {len(found.names)}; Ray must set "
            "the devices' variable, so start the node with no RAY_EXPERIMENTAL_NOSET_ variable"
        )
    return found


def _pages(options: RayWorkerOptions, share: Share, spec: WorkerSpec, folder: Path) -> int:
    """A worker's share of the node's memory is its share of the CPUs, but at least one context."""
    config = config_of(spec, folder)
    settings = Settings(
        options.model,
        backend=spec.backend,
        quantization=spec.quantization,
        kv_tokens=options.kv_tokens,
        max_model_len=options.max_length,
        max_num_seqs=spec.limits.max_num_seqs,
    )
    if spec.placement.devices:
        return memory.most_pages(settings, config)
    sizes = measure_weights(folder, config, spec.quantization)
    taken = sizes.total_bytes()
    ranks = spec.part.count if spec.part else spec.ranks  # on this node
    if spec.backend == "torch":
        taken = memory.torch_bytes(sizes, ranks, on_cpu=True, share=ranks / spec.ranks)
    taken += spec.kv_host_bytes
    if spec.draft_folder:
        taken += sum(draft_bytes(Path(spec.draft_folder), spec.backend, spec.quantization))
    elif spec.draft_head and (head := find_head(folder, config)):
        taken += sum(draft_bytes(head, spec.backend, spec.quantization))
    if spec.encodes and (blocks := spec.limits.embedding_blocks):
        cache_bytes = blocks * config.embedding_block_bytes
        taken += memory.encoder_bytes(
            settings, open_checkpoint(folder).tower_parameters, cache_bytes
        )
    most = memory.kv_pages(
        settings, config, taken, host.free_memory(), [spec.ranks], sizes.is_quantized
    )
    if options.kv_tokens:
        return most
    own = memory.kv_pages_of_share(config, share.node_memory - taken, share.cpus / share.node_cpus)
    own //= memory.kv_copies(config, spec.ranks)
    return min(most, max(own, CacheShape(config).most_pages(options.max_length)))


if __name__ == "__main__":
    _options = msgspec.json.decode(sys.argv[1], type=RayWorkerOptions)
    child.run(partial(complete_spec, _options, msgspec.json.decode(sys.argv[2], type=Share)))
