"""The kernels that sample. A job is one row of logits, either to draw from or to score.

Every sum and maximum is of integers, so no layout, batch or order of atomics can change a result:

- A token's *key* is its logit's bits and then its id, reversed. The likelier token has the greater
  key, and so has the lower of two ids that tie. Top-k and top-p each come down to a least key.
- A token's *weight* is its probability beside the best token's, in fixed point.

Nothing is sorted. All kernels but `_draw_token` have a program for each tile of each row.

1. `_find_peaks` edits the logits, and finds the greatest key among the ids of each remainder by
   PEAKS. A top-k of up to PEAKS keeps no key below the least of these peaks.
2. `_fill_buckets` serves the other cuts, with a histogram by distance below the best logit.
3. `_list_candidates` lists the tokens that may be the last one kept, usually a few hundred. It adds
   up each tile's weights that are sure to be kept.
4. `_draw_token` finds the cuts among the candidates, and then the tile and the token that are hit.
5. `_score_token` sums the weights of a whole row, ranks its token and lists the likeliest.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.backends.torch.kernels.layout import padded

ID_BITS = tl.constexpr(22)
LAST_ID = tl.constexpr(2**22 - 1)
KEY_BIAS = tl.constexpr(2**31 - 1)  # makes every key positive, so that 0 can stand for none
BEST_WEIGHT = tl.constexpr(2.0**40)  # a row's weights add up to less than 2^63
PEAKS = tl.constexpr(128)
BUCKETS = tl.constexpr(1024)
BUCKETS_PER_HALVING = tl.constexpr(25)  # so all weights above zero have a bucket
TILE = tl.constexpr(4096)
CHUNK = tl.constexpr(1024)  # of a list that is read in a loop
NEVER = tl.constexpr(float("-inf"))


class Job(NamedTuple):
    """A row of the table that the kernels read. It is float64, which holds these integers too."""

    row: int
    logits_at: int
    vocab: int
    scale: float  # turns a difference of logits into halvings; 0 is greedy
    top_k: int = 0  # to score, how many tokens are listed
    top_p: float = 1.0
    min_p: float = 0.0
    uniform: float = 0.0
    forced: int = -1  # the token to score, if it is not the one drawn
    last_bucket: int = 0  # takes all tokens further down too; 0 if no histogram is needed
    candidates_at: int = -1
    edited_at: int = -1
    # These places are in `words`.
    mask_at: int = -1
    biases_at: int = 0  # pairs of an id and a float's bits
    biases: int = 0
    seen_at: int = 0  # pairs of an id and how often it is in the output
    seen: int = 0
    repetition: float = 1.0
    frequency: float = 0.0
    presence: float = 0.0


def _column(name: str) -> tl.constexpr:
    return tl.constexpr(Job._fields.index(name))


FIELDS = tl.constexpr(len(Job._fields))
ROW, LOGITS_AT, VOCAB, SCALE = map(_column, ["row", "logits_at", "vocab", "scale"])
TOP_K, TOP_P, MIN_P, UNIFORM = map(_column, ["top_k", "top_p", "min_p", "uniform"])
FORCED, LAST_BUCKET, CANDIDATES_AT = map(_column, ["forced", "last_bucket", "candidates_at"])
EDITED_AT, MASK_AT, BIASES_AT, BIASES = map(
    _column, ["edited_at", "mask_at", "biases_at", "biases"]
)
SEEN_AT, SEEN, REPETITION = map(_column, ["seen_at", "seen", "repetition"])
FREQUENCY, PRESENCE = map(_column, ["frequency", "presence"])

# A job's state is int64, and starts as zeros: the peaks, the histogram, how many candidates there
# are, and the weight that is kept in each tile.
HISTOGRAM = PEAKS
LISTED = tl.constexpr(PEAKS.value + BUCKETS.value)
TILE_SUMS = tl.constexpr(LISTED.value + 1)
# A row of scores: the sum of all weights, how many keys are above the token's, the best key, the
# token's key, and then the greatest keys in order.
TOTAL, ABOVE, BEST, CHOSEN, TOP = map(tl.constexpr, range(5))


def run_jobs(
    logits: Tensor, draws: list[Job], scored: list[Job], table: Tensor, words: Tensor
) -> tuple[Tensor, Tensor | None]:
    """Gives each row's token, and a row of scores for each job of `scored`.

    `table` holds `draws` and then `scored`. The launches depend on the jobs, but no result does.
    """
    jobs, (rows, width) = draws + scored, logits.shape
    assert width <= LAST_ID.value
    assert logits.stride(1) == 1
    tiles = -(-width // TILE.value)
    # Given no limit, ptxas may aim for 64 registers and spill.
    options = {"TILES": padded(tiles), "num_warps": 8, "maxnreg": 128, "enable_fp_fusion": False}
    states = logits.new_zeros((len(jobs), TILE_SUMS.value + padded(tiles)), dtype=torch.int64)
    tokens = logits.new_zeros(rows, dtype=torch.int32)
    edited = logits.new_empty(max(job.edited_at for job in jobs) + width)
    candidates = tokens.new_empty(max(job.candidates_at for job in jobs) + width)
    shared = logits, edited, table, states

    _find_peaks[len(jobs), tiles](*shared, words, **options)
    if any(job.last_bucket for job in draws):
        _fill_buckets[len(draws), tiles](*shared, **options)
    if any(job.scale for job in draws) or any(job.top_k for job in scored):
        _list_candidates[len(jobs), tiles](*shared, candidates, **options)
    if draws:
        _draw_token[(len(draws),)](*shared, candidates, tokens, **options)
    if not scored:
        return tokens, None
    scores = states.new_zeros((len(scored), TOP.value + max(job.top_k for job in scored)))
    _score_token[len(scored), tiles](
        *shared, candidates, tokens, scores, scores.stride(0), len(draws), **options
    )
    return tokens, scores


@triton.jit(do_not_specialize=["logits"])
def _find_peaks(
    logits: tl.tensor,
    edited: tl.tensor,
    table: tl.tensor,
    states: tl.tensor,
    words: tl.tensor,
    TILES: tl.constexpr,
) -> None:
    job, state, row = _locate(tl.program_id(0), logits, edited, table, states, TILES)
    if _integer(job, EDITED_AT) >= 0:
        _edit_tile(job, logits + _integer(job, LOGITS_AT), row, words)
    lines = tl.program_id(1) * TILE + tl.arange(0, TILE // PEAKS) * PEAKS
    ids = lines[:, None] + tl.arange(0, PEAKS)[None, :]
    peaks = tl.max(_keys(_read(job, row, ids), ids), 0)
    tl.atomic_max(state + tl.arange(0, PEAKS), peaks, sem="relaxed")


@triton.jit
def _edit_tile(job: tl.tensor, source: tl.tensor, row: tl.tensor, words: tl.tensor) -> None:
    """Writes this program's tile of `row`. The barriers let a thread read what another wrote."""
    mask_at = _integer(job, MASK_AT)
    for start in range(0, TILE, CHUNK):
        ids = tl.program_id(1) * TILE + start + tl.arange(0, CHUNK)
        inside = ids < _integer(job, VOCAB)
        bits = tl.load(words + mask_at + (ids >> 5), inside & (mask_at >= 0), -1) >> (ids & 31)
        tl.store(row + ids, tl.where((bits & 1) != 0, _read(job, source, ids), NEVER), inside)
    tl.debug_barrier()

    count = _integer(job, BIASES).to(tl.int32)
    for start in range(0, count, CHUNK):
        at, mine, bias = _pairs_in_tile(job, row, words + _integer(job, BIASES_AT), start, count)
        biased = tl.load(at, mine, 0.0) + bias.to(tl.float32, bitcast=True)
        tl.debug_barrier()
        tl.store(at, biased, mine)
    tl.debug_barrier()

    count, repetition = _integer(job, SEEN).to(tl.int32), _real(job, REPETITION)
    for start in range(0, count, CHUNK):
        at, mine, times = _pairs_in_tile(job, row, words + _integer(job, SEEN_AT), start, count)
        before = tl.load(at, mine, 0.0)
        after = tl.where(before < 0, before * repetition, tl.div_rn(before, repetition))
        after = tl.minimum(tl.maximum(after, -1e30), 1e30)
        after -= _real(job, FREQUENCY) * times.to(tl.float32)
        after -= tl.where(times > 0, _real(job, PRESENCE), 0.0)
        tl.debug_barrier()
        tl.store(at, after, mine & (before > NEVER))
    tl.debug_barrier()


@triton.jit
def _pairs_in_tile(
    job: tl.tensor, row: tl.tensor, pairs: tl.tensor, start: tl.tensor, count: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For a chunk of pairs: each id's logit's address, whether it is this tile's, and its value."""
    places = start + tl.arange(0, CHUNK)
    ids = tl.load(pairs + 2 * places, places < count, -1)
    mine = (ids >= 0) & (ids // TILE == tl.program_id(1)) & (ids < _integer(job, VOCAB))
    return row + ids, mine, tl.load(pairs + 2 * places + 1, mine, 0)


@triton.jit(do_not_specialize=["logits"])
def _fill_buckets(
    logits: tl.tensor, edited: tl.tensor, table: tl.tensor, states: tl.tensor, TILES: tl.constexpr
) -> None:
    job, state, row = _locate(tl.program_id(0), logits, edited, table, states, TILES)
    last = _integer(job, LAST_BUCKET)
    if last > 0:
        values = _read(job, row, tl.program_id(1) * TILE + tl.arange(0, TILE))
        best = _best_key(state)
        weights, buckets = _weights(job, values, best), _buckets(job, values, best)
        sizes = tl.where(_integer(job, TOP_K) > 0, tl.minimum(weights, 1), weights)
        near = (buckets < last) & (sizes > 0)
        tl.atomic_add(state + HISTOGRAM + buckets, sizes, near, sem="relaxed")
        # Most of the vocabulary is in the last bucket, and takes one atomic for the tile.
        tl.atomic_add(state + HISTOGRAM + last, tl.sum(tl.where(near, 0, sizes)), sem="relaxed")


@triton.jit(do_not_specialize=["logits"])
def _list_candidates(
    logits: tl.tensor,
    edited: tl.tensor,
    table: tl.tensor,
    states: tl.tensor,
    candidates: tl.tensor,
    TILES: tl.constexpr,
) -> None:
    job, state, row = _locate(tl.program_id(0), logits, edited, table, states, TILES)
    if tl.load(job + SCALE) > 0:
        ids = tl.program_id(1) * TILE + tl.arange(0, TILE)
        values, top_k = _read(job, row, ids), _integer(job, TOP_K)
        best, tile_sum = _best_key(state), state + TILE_SUMS + tl.program_id(1)
        if _integer(job, LAST_BUCKET) > 0:
            weights, buckets = _weights(job, values, best), _buckets(job, values, best)
            sizes = tl.load(state + HISTOGRAM + tl.arange(0, BUCKETS))
            limit = tl.where(top_k > 0, top_k, _top_p_limit(job, tl.sum(sizes)))
            edge = tl.sum((tl.cumsum(sizes, 0) < limit).to(tl.int32))
            # Top-p may follow top-k, and cut anywhere above it.
            sure = (buckets < edge) & (top_k == 0)
            tl.store(tile_sum, tl.sum(tl.where(sure, weights, 0)))
            _append(job, state, candidates, ids, (buckets <= edge) & (weights > 0) & ~sure)
        elif top_k > 0:
            least = tl.min(tl.load(state + tl.arange(0, PEAKS)))
            _append(job, state, candidates, ids, (_keys(values, ids) >= least) & (values > NEVER))
        else:
            tl.store(tile_sum, tl.sum(_weights(job, values, best)))


@triton.jit
def _append(
    job: tl.tensor, state: tl.tensor, candidates: tl.tensor, ids: tl.tensor, wanted: tl.tensor
) -> None:
    """Tiles come in any order, on which nothing that reads the list depends."""
    ones = wanted.to(tl.int32)
    count = tl.sum(ones)
    if count > 0:
        start = tl.atomic_add(state + LISTED, count.to(tl.int64), sem="relaxed")
        free = candidates + _integer(job, CANDIDATES_AT) + start
        tl.store(free + (tl.cumsum(ones, 0) - 1), ids, wanted)


@triton.jit(do_not_specialize=["logits"])
def _draw_token(
    logits: tl.tensor,
    edited: tl.tensor,
    table: tl.tensor,
    states: tl.tensor,
    candidates: tl.tensor,
    tokens: tl.tensor,
    TILES: tl.constexpr,
) -> None:
    job, state, row = _locate(tl.program_id(0), logits, edited, table, states, TILES)
    best = _best_key(state)
    token = _id_of(best)
    if tl.load(job + SCALE) > 0:
        least = _cut(job, state, row, candidates, best, TILES)
        # Volatile, since atomics have changed the sums behind this core's cache.
        sums = tl.load(state + TILE_SUMS + tl.arange(0, TILES), volatile=True)
        total = tl.sum(sums)
        if total > 0:  # else no logit is finite
            target = (tl.load(job + UNIFORM) * total.to(tl.float64)).to(tl.int64)
            target = tl.minimum(target, total - 1)
            passed = tl.cumsum(sums, 0) <= target
            target -= tl.sum(tl.where(passed, sums, 0))
            first = tl.sum(passed.to(tl.int32)) * TILE
            ids = first + tl.arange(0, TILE)
            values = _read(job, row, ids)
            weights = tl.where(_keys(values, ids) >= least, _weights(job, values, best), 0)
            token = first + tl.sum((tl.cumsum(weights, 0) <= target).to(tl.int32))
    tl.store(tokens + _integer(job, ROW), tl.minimum(token, _integer(job, VOCAB).to(tl.int32) - 1))


@triton.jit
def _cut(
    job: tl.tensor,
    state: tl.tensor,
    row: tl.tensor,
    candidates: tl.tensor,
    best: tl.tensor,
    TILES: tl.constexpr,
) -> tl.tensor:
    """Gives the least key that is kept, and adds the kept candidates to their tiles' sums."""
    count, top_k = tl.load(state + LISTED).to(tl.int32), _integer(job, TOP_K)
    listed, least = candidates + _integer(job, CANDIDATES_AT), best * 0
    if top_k > 0:
        least = _select(job, row, listed, count, best, top_k, False)
    if tl.load(job + TOP_P) < 1:
        if top_k > 0:
            total, _below, _above = _split(job, row, listed, count, best, least, True)
        else:
            total = tl.sum(tl.load(state + HISTOGRAM + tl.arange(0, BUCKETS)))
        sure = tl.sum(tl.load(state + TILE_SUMS + tl.arange(0, TILES)))
        least = _select(job, row, listed, count, best, _top_p_limit(job, total) - sure, True)
    tl.debug_barrier()  # every thread has read the sums
    for start in range(0, count, CHUNK):
        keys, weights = _read_listed(job, row, listed, start, count, best)
        kept = (keys >= least) & (weights > 0)
        tl.atomic_add(state + TILE_SUMS + _id_of(keys) // TILE, weights, kept, sem="relaxed")
    tl.debug_barrier()
    return least


@triton.jit
def _select(
    job: tl.tensor,
    row: tl.tensor,
    listed: tl.tensor,
    count: tl.tensor,
    best: tl.tensor,
    limit: tl.tensor,
    BY_WEIGHT: tl.constexpr,
) -> tl.tensor:
    """The key at which the best candidates' count or weight reaches `limit`, or else 0.

    This is a bisection whose ends move on to the nearest key, so it takes about log2(count) rounds.
    """
    low, high = best * 0, best
    while low < high:
        middle = (low + high + 1) >> 1
        size, below, above = _split(job, row, listed, count, best, middle, BY_WEIGHT)
        low = tl.where(size >= limit, above, low)
        high = tl.where(size >= limit, high, below)
    return low


@triton.jit
def _split(
    job: tl.tensor,
    row: tl.tensor,
    listed: tl.tensor,
    count: tl.tensor,
    best: tl.tensor,
    pivot: tl.tensor,
    BY_WEIGHT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The count or weight of the candidates from `pivot` up, and the nearest key on each side."""
    sizes = tl.zeros([CHUNK], tl.int64)
    below, above = sizes, sizes + best
    for start in range(0, count, CHUNK):
        keys, weights = _read_listed(job, row, listed, start, count, best)
        is_above = keys >= pivot
        if BY_WEIGHT:
            sizes += tl.where(is_above, weights, 0)
        else:
            sizes += is_above.to(tl.int64)
        below = tl.where(is_above, below, tl.maximum(below, keys))
        above = tl.where(is_above, tl.minimum(above, keys), above)
    return tl.sum(sizes), tl.max(below), tl.min(above)


@triton.jit(do_not_specialize=["logits", "score_stride", "first_job"])
def _score_token(
    logits: tl.tensor,
    edited: tl.tensor,
    table: tl.tensor,
    states: tl.tensor,
    candidates: tl.tensor,
    tokens: tl.tensor,
    scores: tl.tensor,
    score_stride: tl.tensor,
    first_job: tl.tensor,
    TILES: tl.constexpr,
) -> None:
    job, state, row = _locate(first_job + tl.program_id(0), logits, edited, table, states, TILES)
    out, best = scores + tl.program_id(0).to(tl.int64) * score_stride, _best_key(state)
    forced, place = _integer(job, FORCED).to(tl.int32), tokens + _integer(job, ROW)
    token = tl.maximum(forced, tl.load(place, forced < 0, 0))
    # A prompt may hold an id that the tokeniser lacks, which `_read` would leave out.
    chosen = _keys(_orderly(tl.load(row + token)), token)
    ids = tl.program_id(1) * TILE + tl.arange(0, TILE)
    values = _read(job, row, ids)
    above = (_keys(values, ids) > chosen) & (ids < _integer(job, VOCAB))
    tl.atomic_add(out + TOTAL, tl.sum(_weights(job, values, best)), sem="relaxed")
    tl.atomic_add(out + ABOVE, tl.sum(above.to(tl.int32)).to(tl.int64), sem="relaxed")
    if tl.program_id(1) == 0:
        tl.store(place, token, forced >= 0)
        tl.store(out + BEST, best)
        tl.store(out + CHOSEN, chosen)
        listed, count = candidates + _integer(job, CANDIDATES_AT), tl.load(state + LISTED)
        key = best + 1
        for number in range(0, _integer(job, TOP_K).to(tl.int32)):
            _size, key, _above = _split(job, row, listed, count.to(tl.int32), best, key, False)
            tl.store(out + TOP + number, key)


@triton.jit
def _locate(
    number: tl.tensor,
    logits: tl.tensor,
    edited: tl.tensor,
    table: tl.tensor,
    states: tl.tensor,
    TILES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The addresses of a job, its state and its logits, which are a copy if they are edited."""
    job = table + number.to(tl.int64) * FIELDS
    row = logits + _integer(job, LOGITS_AT)
    if _integer(job, EDITED_AT) >= 0:
        row = edited + _integer(job, EDITED_AT)
    return job, states + number.to(tl.int64) * (TILE_SUMS + TILES), row


@triton.jit
def _integer(job: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    return tl.load(job + FIELD).to(tl.int64)


@triton.jit
def _real(job: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    return tl.load(job + FIELD).to(tl.float32)


@triton.jit
def _read(job: tl.tensor, row: tl.tensor, ids: tl.tensor) -> tl.tensor:
    return _orderly(tl.load(row + ids, ids < _integer(job, VOCAB).to(tl.int32), NEVER))


@triton.jit
def _read_listed(
    job: tl.tensor,
    row: tl.tensor,
    listed: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    best: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """The keys and weights of a chunk of candidates. Both are 0 beyond the end of the list."""
    places = start + tl.arange(0, CHUNK)
    ids = tl.load(listed + places, places < count, LAST_ID)
    values = _read(job, row, ids)
    return tl.where(places < count, _keys(values, ids), 0), _weights(job, values, best)


@triton.jit
def _orderly(values: tl.tensor) -> tl.tensor:
    """NaN is never drawn, and infinity is merely very likely."""
    return tl.where(values > NEVER, tl.minimum(values, 3e38), NEVER)


@triton.jit
def _keys(values: tl.tensor, ids: tl.tensor) -> tl.tensor:
    bits = values.to(tl.int32, bitcast=True)
    ordered = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)  # the same for -0 and +0
    return ((ordered.to(tl.int64) + KEY_BIAS) << ID_BITS) + (LAST_ID - ids)


@triton.jit
def _id_of(keys: tl.tensor) -> tl.tensor:
    return LAST_ID - (keys & LAST_ID).to(tl.int32)


@triton.jit
def _best_key(state: tl.tensor) -> tl.tensor:
    return tl.max(tl.load(state + tl.arange(0, PEAKS)))


@triton.jit
def _halvings(job: tl.tensor, values: tl.tensor, best: tl.tensor) -> tl.tensor:
    """How far each logit is below the best key's. NaN if all logits are -inf."""
    ordered = ((best >> ID_BITS) - KEY_BIAS).to(tl.int32)
    size = tl.abs(ordered).to(tl.float32, bitcast=True)
    return (tl.where(ordered < 0, -size, size) - values) * _real(job, SCALE)


@triton.jit
def _weights(job: tl.tensor, values: tl.tensor, best: tl.tensor) -> tl.tensor:
    shares = tl.exp2(-_halvings(job, values, best))
    return tl.where(shares >= _real(job, MIN_P), shares * BEST_WEIGHT, 0.0).to(tl.int64)


@triton.jit
def _buckets(job: tl.tensor, values: tl.tensor, best: tl.tensor) -> tl.tensor:
    depths, last = _halvings(job, values, best) * BUCKETS_PER_HALVING, _real(job, LAST_BUCKET)
    return tl.where(depths < last, depths, last).to(tl.int32)


@triton.jit
def _top_p_limit(job: tl.tensor, total: tl.tensor) -> tl.tensor:
    """The weight that the kept tokens must reach. The best token is always kept."""
    share = _real(job, TOP_P).to(tl.float64)  # rounded to fp32, as in C++
    return tl.maximum((share * total.to(tl.float64)).to(tl.int64), 1)
