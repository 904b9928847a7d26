"""The real router and engines, around made-up arithmetic and a network that a seed controls.

A page here holds a running hash of the tokens up to each of its positions, and a token is chosen
from all of a sequence's pages. So a page that is stale, misplaced or missing changes the answer.
So does a page of another scope, or a grammar's mask for another position, or a wrong row of media.
A window's pages and a recurrent state hold the same hashes, and a step checks all that it reads.
"""

import random
from collections import defaultdict, deque
from itertools import accumulate, chain, islice, repeat

from msgspec.structs import replace

from baton.backends.batch import StepOutput
from baton.engine.adapters import LoadAdapter
from baton.engine.cache.pulls import Abandon, Fetch
from baton.engine.engine import Engine
from baton.engine.grammar import ComputeDraftMasks, ComputeMask, DropGrammar
from baton.engine.media.cache import Encoding
from baton.engine.media.inputs import AbandonEmbeddings, EmbeddingFetch
from baton.protocol.adapters import Adapter
from baton.protocol.costs import Costs
from baton.protocol.media import Span, Stretch
from baton.protocol.messages import Directive, Token
from baton.protocol.model import (
    PAGE_TOKENS,
    AttentionLayers,
    Fingerprint,
    ModelConfig,
    RecurrentLayers,
    Rope,
    attention_groups,
)
from baton.protocol.page_layout import page_layout
from baton.protocol.pages import pages_for
from baton.protocol.sequence import Logprobs, Sampling, Sequence
from baton.protocol.workers import Endpoint, Limits, WorkerInfo
from baton.router.adapters import PIECE_BYTES
from baton.router.handoff import Drained, Fail, Publish
from baton.router.legs import Send
from baton.router.policy.choice import RoutingOptions
from baton.router.router import Router
from baton.router.worker_state import Reason

VOCAB = 100
_CONFIG = ModelConfig(VOCAB, 16, 16, 1, 1, 1, 16, 4096, 1e-5, Rope(1e4), True, media_depth=1)
FINGERPRINT = Fingerprint("w", _CONFIG)
_RECURRENT = RecurrentLayers((3, 4), 1, 1, 16, 16, 4)  # two pages of state
MODELS = {
    "plain": _CONFIG,
    "windowed": replace(_CONFIG, cache=attention_groups([20, 20, 0]), bidirectional_media=True),
    "only windows": replace(_CONFIG, cache=attention_groups([40, 8])),
    "hybrid": replace(_CONFIG, cache=(AttentionLayers((0,)), _RECURRENT)),
    "hybrid with windows": replace(_CONFIG, cache=(*attention_groups([33, 0]), _RECURRENT)),
}
POOLING = replace(_CONFIG, cache=(), causal=False, generates=False, media_depth=0)
# The last two come in two pieces, and "broken" never loads.
_SIZES = {"a": 1, "b": 1, "broken": 1, "c": PIECE_BYTES, "d": PIECE_BYTES}
ADAPTERS = {name: Adapter(name, name.encode() * size + b".", 1) for name, size in _SIZES.items()}
# About those of a small model on one core.
COSTS = Costs(step=0.01, stream=0.002, key=1e-6, token=0.002, pair=5e-7, moved=2e-5)
TEST = Reason("policy", "test")
_BLOCKS = 4  # of embeddings


def sequence(length, max_tokens=8, *, start=0, **sampling):
    prompt = tuple((start + i) % VOCAB for i in range(length))
    return Sequence(prompt, Sampling(max_tokens, VOCAB, **sampling))


def with_media(item, *items):
    """Each is (name, start, rows), and lies in two stretches with a token between them."""
    spans = []
    for name, start, rows in items:
        key, half = bytes([name, rows]) * 16, rows // 2
        spans += [
            Span(start, Stretch(half), key, 0, rows),
            Span(start + half + 1, Stretch(rows - half), key, half, rows),
        ]
    return replace(item, media=tuple(spans))


def embedding(key, row):
    return hash((*key[:2], row))


def inputs(tokens, position, spans, row_of=embedding):
    """The tokens from `position` on, with rows of media in place of their placeholders."""
    values = list(tokens)
    for span in spans:
        for at in range(max(span.start, position), min(span.end, position + len(values))):
            values[at - position] = row_of(span.key, span.first + at - span.start)
    return values


def first_hash(scope):
    return int.from_bytes(scope.salt + scope.adapter.encode(), "little")


def running_hashes(tokens, scope):
    first = first_hash(scope)
    return list(accumulate(tokens, lambda state, token: hash((state, token)), initial=first))[1:]


def state_page(last_hash, index):
    return [last_hash - 1 - index] * PAGE_TOKENS


def mask_after(length):
    return length.to_bytes(4, "little")


def draw(state, sampling, mask):
    return (hash(tuple(state)) + sampling.choice + sum(mask if sampling.grammar else b"")) % VOCAB


def pooled(tokens, second_segment, rows):
    return repr((list(tokens), second_segment, rows)).encode()


def right_answer(sequence):
    if sequence.sampling.reduction:
        return [0]
    state = running_hashes(inputs(sequence.prompt, 0, sequence.media), sequence.scope)
    output = []
    while len(output) < sequence.sampling.max_tokens:
        output.append(draw(state, sequence.sampling, mask_after(len(state))))
        if output[-1] in sequence.sampling.stop_ids:
            break
        state.append(hash((state[-1], output[-1])))
    return output


def served(simulation, item):
    seq = simulation.submit(item)
    simulation.finish()
    assert seq.output == right_answer(item)
    return seq


def worker_info(name, role, limits, costs=COSTS, config=_CONFIG):
    computing = ["share"] + ["reserve", "stream_pages", "recall", "adapters"] * config.causal
    abilities = frozenset(["encode"] + computing * (role != "encode"))
    endpoint, fingerprint = Endpoint("tcp", name, name), Fingerprint("w", config)
    return WorkerInfo(
        name, role, 0, "", "fake", "fake", abilities, fingerprint, limits, endpoint, costs
    )


class FakeWorker:
    def __init__(
        self,
        name,
        role,
        pages=64,
        step_tokens=48,
        max_num_seqs=8,
        gap=None,
        *,
        overlaps=False,
        speculates=False,
        max_loras=2,
        config=_CONFIG,
    ):
        pages *= role != "encode" and config.causal
        limits = Limits(pages, step_tokens, max_num_seqs, gap, _BLOCKS, None, speculates, max_loras)
        self.info = worker_info(name, role, limits, config=config)
        self.layout = page_layout(config)
        self.blocks = [[-1] * PAGE_TOKENS for _ in range(_BLOCKS)]
        self.encodings = []
        self.loads = []  # of adapters, that have yet to be done
        self.adapters = {-1: ""}  # by slot
        self.adapters_loaded = 0
        self.rows_encoded = 0
        self.engine = Engine(self.info.fingerprint, limits, COSTS)
        self.rows = 0  # computed so far
        self.memory = [[-1] * PAGE_TOKENS for _ in range(pages)]
        self.inbox, self.outbox = deque(), deque()
        self.claims = deque()  # the tickets that it has pulled, on their way to the frontend
        self.overlaps = overlaps
        self.plan = {}  # the oldest step in flight
        self.draws = None  # once its sampling has started: the masks of each chunk that is sampled
        self.ahead = None  # the step behind it, once that has been planned; it may be empty
        self.sampled = {}  # the tokens of the last step that was computed, by row
        self.pulls = {}
        self.abandoned = set()
        self.masks = {}  # those being worked out, by sequence
        self.draft_masks = {}  # the same, for the drafts of its step
        self.asleep = False  # its pages cannot be pulled meanwhile
        self.missed = False  # a command to it has been lost

    def is_empty(self):
        load = self.engine.load()
        held = load.running, load.waiting, load.leases, load.pages.pinned, load.embeddings.pinned
        return not any(held)

    def start_sampling(self):
        """A row of logits here is a chunk's number."""
        self.draws = {}
        for row, (seq, chunk) in enumerate(self.plan.items()):
            if chunk.sample and (seq.mask or not seq.sampling.grammar):
                assert len(chunk.sample.history) == chunk.sample.position, "a history is short"
                masks = [seq.mask, *seq.draft_masks] if seq.sampling.grammar else repeat(None)
                self.draws[row] = list(islice(masks, 1 + len(chunk.drafts)))

    def compute(self):
        """Computes the oldest step, as late as can be: just before it is recorded."""
        outputs = [self._compute(row, *item) for row, item in enumerate(self.plan.items())]
        self.sampled = {row: outputs[row].tokens[0] for row in self.draws}
        return outputs

    def pages_of(self, chunk):
        """Each table's pages by their numbers, and the pages of state to read and to write."""
        pages, layout = iter(chunk.pages), self.layout
        ranges = layout.pages_read(chunk.position, chunk.position + len(chunk.tokens))
        tables = [dict(zip(each, islice(pages, len(each)), strict=True)) for each in ranges]
        state = list(pages)
        assert len(state) == (2 + len(chunk.drafts)) * layout.state_pages
        return tables, state[: layout.state_pages], state[layout.state_pages :]

    def _read(self, seq, chunk, tables, state_pages):
        """The hashes before the chunk, from a table of full attention if there is one."""
        start = chunk.position

        def read(pages):
            values = chain(*map(self.memory.__getitem__, pages.values()))
            return list(values)[: start - PAGE_TOKENS * next(iter(pages))]

        if self.layout.tables[0].window:
            hashes = running_hashes(inputs(seq.tokens[:start], 0, seq.media), seq.scope)
        else:
            hashes = read(tables[0])
        for table, pages in enumerate(tables):
            if table or self.layout.tables[0].window:
                expected = [each + table for each in hashes[PAGE_TOKENS * next(iter(pages)) :]]
                assert read(pages) == expected, "a window's page is wrong"
        for index, page in enumerate(state_pages if start else ()):
            assert self.memory[page] == state_page(hashes[-1], index), "a state is wrong"
        return hashes

    def _compute(self, number, seq, chunk):
        assert self.adapters[chunk.adapter] == seq.scope.adapter, "an adapter is wrong"
        if chunk.pool:
            assert (chunk.position, chunk.pages) == (0, [])
            return StepOutput(pooled=pooled(chunk.tokens, chunk.second_segment, chunk.pool.rows))
        for source, target in chunk.copies:
            self.memory[target] = self.memory[source].copy()
        tables, state_read, state_written = self.pages_of(chunk)
        state = self._read(seq, chunk, tables, state_read)
        self.rows += len(chunk.tokens)
        last = state[-1] if state else first_hash(seq.scope)
        ids = [token if token >= 0 else self.sampled[-1 - token] for token in chunk.tokens]
        values = inputs(
            ids, chunk.position, chunk.media, lambda key, row: chunk.embeddings[key][row]
        )
        for position, token in enumerate(values, chunk.position):
            state.append(last := hash((last, token)))
            page, offset = divmod(position, PAGE_TOKENS)
            for table, pages in enumerate(tables):
                self.memory[pages[page]][offset] = last + table
        undrafted = len(state) - len(chunk.drafts)
        for place, page in enumerate(state_written):
            drafts, index = divmod(place, self.layout.state_pages)
            self.memory[page] = state_page(state[undrafted - 1 + drafts], index)
        tokens = ()
        for drafts, mask in enumerate(self.draws.get(number, ())):
            if tokens == tuple(chunk.drafts[:drafts]):
                tokens += (draw(state[: undrafted + drafts], seq.sampling, mask),)
        if not chunk.logprobs:
            return StepOutput(tokens)
        rows = range(len(state) - bool(chunk.sample))[-len(chunk.logprobs.targets) :]
        return StepOutput(tokens, prompt_logprobs=[Logprobs(state[row], [], 1) for row in rows])


class Simulation:
    """Each move is one thread's turn. Tests script the moves, or let the seed choose."""

    most_moves = 1_000_000  # in one `run`

    def __init__(self, *workers, seed=0, split="always", **policy):
        self.random = random.Random(seed)
        self.router = Router("frontend", RoutingOptions(split, **policy))
        self.now = 0.0
        self.workers = {}
        self.output = defaultdict(list)
        self.endings = defaultdict(list)
        self.scores = {}
        self.drained = []
        self.tickets = deque()  # the prefill queue
        self.pages_moved = 0
        self.fail_copies = 0.0
        self.starting = []  # the roles of workers that the router is told to expect
        for worker in workers:
            self.join(worker)

    def join(self, worker):
        self.workers[worker.info.id] = worker
        self.router.join(worker.info, self.now)

    def kill(self, worker):
        del self.workers[worker.info.id]
        if worker.info.id in self.router.workers:
            self.router.lose(worker.info.id, self.now)

    def tick(self, seconds=1.0):
        self.now += seconds
        self.router.tick(self.now, self.starting)

    def submit(self, sequence):
        return self.submit_choices([sequence])[0]

    def submit_choices(self, items):
        return self.submit_prompts([items])

    def submit_prompts(self, prompts):
        first = prompts[0][0]
        payloads = {span.key: span.key for span in first.media}
        return self.router.submit(prompts, self.now, payloads, ADAPTERS.get(first.scope.adapter))

    def run(self, until=lambda: False, *, frozen=()):
        """Moves until the condition holds or nothing can move. `frozen` is (move, worker) pairs."""
        self._collect()
        for _ in range(self.most_moves):
            if until():
                return True
            if not self.move(frozen):
                return False
        raise AssertionError("the cluster is busy and gets nowhere")

    def move(self, frozen=()):
        """Gives one thread a turn. False if none has anything to do."""
        moves = [
            (move, worker)
            for worker in self.workers.values()
            if not worker.asleep
            for move, is_due in (
                (self.command, worker.inbox),
                (self.report, worker.outbox),
                (self.step, True),
                (self.pull, worker.pulls),
                (self.mask, worker.masks),
                (self.mask_drafts, worker.draft_masks),
                (self.encode, worker.encodings),
                (self.load_adapter, worker.loads),
                (self.take_ticket, self.tickets),
                (self.claim, worker.claims),
            )
            if is_due and (move, worker) not in frozen
        ]
        while moves:
            move, worker = moves.pop(int(self.random.random() * len(moves)))
            if move(worker):
                if move in (self.report, self.claim):
                    self._collect_from_router()
                else:
                    self._changed(worker)
                return True
        return False

    def finish(self):
        """Runs to the end, and checks that nothing is left."""
        self.run()
        assert not self.router.seqs, [seq.phase for seq in self.router.seqs.values()]
        for worker in self.workers.values():
            worker.engine.audit()
            assert worker.is_empty(), worker.engine.load()
            member = self.router.workers[worker.info.id]
            assert not any(
                [member.legs, member.streams, member.context_tokens, member.backlog, member.leases]
            )
            assert not member.encoding
        assert all(len(endings) == 1 for endings in self.endings.values())

    def command(self, worker):
        if not worker.inbox:
            return False
        if isinstance(message := worker.inbox.popleft(), Directive):
            worker.engine.direct(message, self.now)
        else:
            worker.engine.handle(message, self.now)
        return True

    def report(self, worker):
        if not worker.outbox:
            return False
        self.router.receive(worker.info.id, worker.outbox.popleft(), self.now)
        return True

    def take_ticket(self, worker):
        """As its owner would, for an idle prefill worker."""
        member, load = self.router.workers.get(worker.info.id), worker.engine.load()
        is_busy = load.running or load.waiting or worker.claims or worker.inbox
        if is_busy or (member or worker.info).role != "prefill":
            return False
        worker.claims.append(self.tickets.popleft())
        return True

    def claim(self, worker):
        self.router.claim(worker.claims.popleft(), worker.info.id, self.now)
        return True

    def step(self, worker):
        """Follows `StepLoop.run`. With overlap, each of its parts is a move."""
        if not worker.plan:
            worker.plan = self.plan(worker)
            return self._collect_from(worker) or bool(worker.plan)
        if worker.draws is None:
            self.sample(worker)
            if worker.overlaps:
                return True
        if worker.overlaps and worker.ahead is None:
            rows = [[row] * (row in worker.draws) for row in range(len(worker.plan))]
            worker.ahead = self.plan(worker, rows)
            return True
        plan, outputs = worker.plan, worker.compute()
        worker.plan, worker.draws, worker.ahead = worker.ahead or {}, None, None
        self.record(worker, plan, outputs)
        return True

    def record(self, worker, plan, outputs):
        worker.draft_masks.clear()
        worker.engine.record(plan, outputs, self.now)

    def plan(self, worker, rows=()):
        plan = worker.engine.plan(rows)
        # The rows of a span that cannot be cut may go over the budget.
        rows = sum(len(chunk.tokens) for chunk in plan.values())
        excess = max((seq.longest_span for seq in plan), default=0)
        is_one_text = len(plan) == 1 and not worker.info.fingerprint.config.causal
        assert rows <= worker.info.limits.step_tokens + excess or is_one_text
        return plan

    def sample(self, worker):
        worker.start_sampling()

    def mask(self, worker):
        seq = self.random.choice(list(worker.masks))
        worker.engine.masked(seq, worker.masks.pop(seq))
        return True

    def mask_drafts(self, worker):
        """All of a sequence's, or only the first few."""
        seq = self.random.choice(list(worker.draft_masks))
        masks = worker.draft_masks.pop(seq)
        seq.draft_masks = masks[: self.random.randint(1, 2 * len(masks))]
        return True

    def encode(self, worker):
        item, embeddings = self.random.choice(worker.encodings), worker.engine.embeddings
        if not item.wanted or item.filled == item.rows:
            worker.encodings.remove(item)
            embeddings.stopped(item)
        elif not item.started:
            embeddings.start(item)
        else:
            assert not item.isolated or len(worker.encodings) == 1, "a suspect has company"
            for row in range(item.filled, end := min(item.rows, item.filled + 24)):
                block = worker.blocks[item.blocks[row // PAGE_TOKENS]]
                block[row % PAGE_TOKENS] = embedding(item.payload, row)
                worker.rows_encoded += 1
            embeddings.fill(item, end)
        return True

    def load_adapter(self, worker):
        load = worker.loads.pop(self.random.randrange(len(worker.loads)))
        assert b"".join(load.pieces) == ADAPTERS[load.digest].data, "an adapter's content is wrong"
        worker.adapters[load.slot] = load.digest
        worker.adapters_loaded += 1
        if load.digest == "broken":
            worker.engine.adapter_failed(load, "it is broken")
        else:
            worker.engine.adapter_loaded(load)
        return True

    def pull(self, worker):
        for fetch in self.random.sample(list(worker.pulls), len(worker.pulls)):
            moved = next(worker.pulls[fetch], None)
            if moved is None:
                del worker.pulls[fetch]
                if isinstance(fetch, EmbeddingFetch):
                    worker.engine.encoder_inputs.stopped(fetch)
                else:
                    worker.engine.fetch_ended(fetch)
            if moved is not False:
                return True
        return False

    def _copy(self, taker, fetch):
        """Follows transfer/wire.py, and yields wherever another thread could get in."""
        name, lease = fetch.source.endpoint.address, fetch.source.lease
        if is_media := isinstance(fetch, EmbeddingFetch):
            selection, targets, rows = None, range(pages_for(fetch.rows)), []
        else:
            selection, targets = fetch.selection, fetch.pages
        first = 0
        while targets and fetch not in taker.abandoned:
            holder = self.workers.get(name)
            if holder and holder.asleep:
                yield False
                continue
            extent = holder and holder.engine.read_lease(lease, selection, first, self.now)
            if not extent:
                return
            if not extent.blocks and not extent.final:
                yield False
                continue
            yield True
            pairs = list(zip(extent.blocks, targets, strict=False))
            broken = self.random.random() < self.fail_copies
            for block, target in pairs:
                source = holder.blocks if is_media else holder.memory
                content = [-1] * PAGE_TOKENS if broken else source[block].copy()
                if is_media:
                    rows += content
                else:
                    taker.memory[target] = content
                    self.pages_moved += 1
            yield True
            if broken or name not in self.workers or not holder.engine.has_lease(lease):
                return
            if pairs and is_media:
                taker.engine.encoder_inputs.fill(fetch, extent.filled, rows)
            elif pairs:
                taker.engine.fetched(fetch, extent.filled // PAGE_TOKENS)
            if extent.final:
                return
            first, targets = first + len(pairs), targets[len(pairs) :]

    def _collect_from(self, worker):
        actions = worker.engine.take_actions()
        for action in actions:
            if isinstance(action, Fetch | EmbeddingFetch):
                worker.pulls[action] = self._copy(worker, action)
            elif isinstance(action, Abandon | AbandonEmbeddings):
                worker.abandoned.add(action.fetch)
            elif isinstance(action, LoadAdapter):
                worker.loads.append(action)
                worker.adapters[action.slot] = None
            elif isinstance(action, Encoding):
                worker.encodings.append(action)
            elif isinstance(action, ComputeMask):
                worker.masks[action.seq] = mask_after(len(action.seq.tokens))
            elif isinstance(action, ComputeDraftMasks):
                lengths = range(first := len(action.seq.tokens) + 1, first + len(action.drafts))
                worker.draft_masks[action.seq] = list(map(mask_after, lengths))
            elif isinstance(action, DropGrammar):
                worker.masks.pop(action.seq, None)
            else:
                worker.outbox.append(action)
        return bool(actions)

    def _changed(self, worker):
        self._collect_from(worker)
        worker.engine.audit()

    def _collect(self):
        for worker in self.workers.values():
            self._changed(worker)
        self._collect_from_router()

    def _collect_from_router(self):
        while actions := self.router.take_actions():
            for action in actions:
                self._act(action)

    def _act(self, action):
        if isinstance(action, Send) and action.worker_id in self.workers:
            self.workers[action.worker_id].inbox.append(action.command)
        elif isinstance(action, Fail):
            self.endings[action.sequence].append(action.error)
        elif isinstance(action, Publish):
            self.tickets.append(action.ticket)
        elif isinstance(action, Drained):
            self._dismiss(self.workers[action.worker_id])
        elif isinstance(action, Token):
            self.output[action.leg.sequence].append(action.id)
            if action.prompt_logprobs is not None:
                self.scores[action.leg.sequence] = [s.chosen for s in action.prompt_logprobs]
            if action.finish:
                self.endings[action.leg.sequence].append(action.finish)

    def _dismiss(self, worker):
        """It reads what was sent before its dismissal, and must then have nothing left."""
        while self.command(worker):
            pass
        while worker.plan:
            worker.ahead = worker.ahead or {}
            self.step(worker)
        self._collect_from(worker)
        while self.pull(worker) or (worker.encodings and self.encode(worker)):
            self._collect_from(worker)
        assert worker.missed or worker.is_empty(), "a drained worker holds something"
        self.drained.append(worker)
        self.kill(worker)
