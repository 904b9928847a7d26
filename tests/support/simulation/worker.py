"""A real engine, with the memory and the steps of a made-up back end."""

from collections import deque
from itertools import chain, islice, repeat

from baton.backends.batch import StepOutput
from baton.engine.engine import Engine
from baton.engine.state import SequenceStatus
from baton.protocol.costs import Costs
from baton.protocol.messages import Cancel, Counted, Report
from baton.protocol.model import (
    PAGE_TOKENS,
    Fingerprint,
)
from baton.protocol.page_layout import page_layout
from baton.protocol.pages import pages_for
from baton.protocol.sequence import Logprobs
from baton.protocol.workers import Endpoint, Limits, WorkerInfo
from tests.support.simulation.arithmetic import (
    PLAIN,
    draw,
    first_hash,
    in_table,
    inputs,
    pooled,
    running_hashes,
    state_page,
)
from tests.support.simulation.network import Channel

# About those of a small model on one core.
COSTS = Costs(step=0.01, stream=0.002, key=1e-6, token=0.002, pair=5e-7, moved=2e-5)
_BLOCKS = 4  # of embeddings
_ADDRESSED = Report | Counted  # for one frontend


def worker_info(name, role, limits, costs=COSTS, config=PLAIN):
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
        config=PLAIN,
        tiers=(),
    ):
        pages *= role != "encode" and config.causal
        limits = Limits(pages, step_tokens, max_num_seqs, gap, _BLOCKS, None, speculates, max_loras)
        self.info = worker_info(name, role, limits, config=config)
        self.role = role
        self.layout = page_layout(config)
        self.blocks = [[-1] * PAGE_TOKENS for _ in range(_BLOCKS)]
        self.encodings = []
        self.loads = []  # of adapters, that have yet to be done
        self.adapters = {-1: ""}  # by slot
        self.adapters_loaded = 0
        self.rows_encoded = 0
        self.tiers = {tier.name: tier for tier in tiers}
        self.tier_jobs = []
        self.clears = 0  # of its tiers
        self.writers_read = set()  # the workers whose blocks it has read from a tier
        self.engine = Engine(self.info.fingerprint, limits, COSTS, [*self.tiers])
        self.rows = 0  # computed so far
        self.memory = [[-1] * PAGE_TOKENS for _ in range(pages)]
        self.has_joined = False
        self.links = {}  # by frontend
        self.inbox, self.outbox = Channel(), Channel()  # of its first link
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
        self.is_idle = False  # it has found nothing to compute, and nothing has changed since
        self.is_leaving = False
        for tier in tiers:
            tier.attach(self)

    def is_empty(self):
        load = self.engine.load()
        held = load.running, load.waiting, load.leases, load.pages.pinned, load.embeddings.pinned
        return not any(held)

    def legs_of(self, frontend):
        """Its legs and leases, but for those that will end with a step in flight."""
        seqs = self.engine._seqs
        ending = {
            leg
            for leg, seq in seqs.items()
            if Cancel(leg) in seq.deferred or seq.status is SequenceStatus.STOPPED
        }
        legs = {*seqs, *self.engine._leases()} - ending
        return {leg for leg in legs if leg.frontend == frontend.name}

    def send(self, message):
        if not self.has_joined:  # a test drives this engine by itself
            self.outbox.append(message)
        elif isinstance(message, _ADDRESSED):
            name = message.frontend if isinstance(message, Counted) else message.leg.frontend
            if link := self.links.get(name):
                link.reports.append(message)
        else:
            self.broadcast(message)

    def broadcast(self, notice):
        for link in self.links.values():
            link.reports.append(notice)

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
                expected = in_table(hashes[PAGE_TOKENS * next(iter(pages)) :], table)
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
        state += [last := hash((last, token)) for token in values]
        for page in range(chunk.position // PAGE_TOKENS, pages_for(len(state))):
            first = max(chunk.position, page * PAGE_TOKENS)
            rows, offset = state[first : (page + 1) * PAGE_TOKENS], first % PAGE_TOKENS
            for table, pages in enumerate(tables):
                self.memory[pages[page]][offset : offset + len(rows)] = in_table(rows, table)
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
