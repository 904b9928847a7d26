"""No request and no user starves another, on the real router and engines."""

import pytest
from msgspec.structs import replace

from baton.errors import RequestError
from baton.protocol.pages import page_keys, root_key, tail_key
from baton.protocol.sequence import Scope
from tests.support.simulation import FakeWorker, Simulation, right_answer, sequence


class Counting(Simulation):
    """Messages arrive between steps, so that waits can be counted in steps."""

    def __init__(self, roles=("both",), *, pages=2048, max_num_seqs=256, step_tokens=256, **policy):
        workers = [FakeWorker(role, role, pages, step_tokens, max_num_seqs) for role in roles]
        super().__init__(*workers, **policy)
        self.asked = {}

    def ask(self, name, prompts, user="", n=1):
        def choice(item, index):
            sampling = replace(item.sampling, choice=index)
            return replace(
                item, sampling=sampling, request=name, user=user, scope=Scope(salt=user.encode())
            )

        groups = [[choice(item, index) for index in range(n)] for item in prompts]
        seqs = self.router.submit(groups, self.now)
        self.asked |= zip(seqs, (item for group in groups for item in group), strict=True)
        return seqs

    def advance(self):
        """One step on every worker."""
        workers = self.workers.values()
        self.run(frozen=[(self.step, worker) for worker in workers])
        for worker in workers:
            self.step(worker)
            if worker.plan:
                self.step(worker)
        self.run(frozen=[(self.step, worker) for worker in workers])

    def steps_until(self, condition):
        for steps in range(10_000):
            if condition():
                return steps
            self.advance()
        raise AssertionError("it never came")

    def _changed(self, worker):
        self._collect_from(worker)  # an audit for each message would take minutes here

    def finish(self):
        self.steps_until(lambda: not self.router.seqs)
        super().finish()
        assert all(seq.output == right_answer(item) for seq, item in self.asked.items())


def inputs(count, length=12):
    return [sequence(length, 1, start=start) for start in range(count)]


def long_answers(count, length=20, tokens=24):
    return [sequence(length, tokens, start=start) for start in range(count)]


LARGE = {"embeddings": (inputs(2048), 1), "choices": (long_answers(2), 128)}
TOPOLOGIES = [("both",), ("prefill", "decode")]


@pytest.mark.parametrize("user", ["", "other"])
@pytest.mark.parametrize("roles", TOPOLOGIES, ids="+".join)
@pytest.mark.parametrize("large", LARGE)
def test_a_chat_waits_three_steps_at_most_beside_a_large_request(large, roles, user):
    cluster, (prompts, n) = Counting(roles), LARGE[large]
    seqs = cluster.ask("large", prompts, n=n)
    for number, tokens in enumerate([1, 2, 1, 2]):
        for _ in range(3):
            cluster.advance()
        [chat] = cluster.ask(f"chat-{number}", [sequence(31, tokens, start=50 + number)], user)
        assert cluster.steps_until(lambda: chat.output) <= 3  # noqa: B023
        assert not all(len(seq.output) == prompts[0].sampling.max_tokens for seq in seqs)
    cluster.finish()


@pytest.mark.parametrize("limit", [{"max_num_seqs": 16}, {"pages": 40}], ids=str)
def test_one_users_many_requests_do_not_keep_another_user_out(limit):
    cluster = Counting(**limit, max_queued=50, max_queue_seconds=30)
    with pytest.raises(RequestError, match="wait"):  # noqa: PT012
        for number, item in enumerate(long_answers(100, tokens=40)):
            cluster.ask(f"flood-{number}", [item], "greedy")
            if number == 20:
                cluster.steps_until(lambda: len(cluster.output) >= 16)
    [chat] = cluster.ask("chat", [sequence(60, 4, start=7)], "modest")
    assert cluster.steps_until(lambda: chat.output) <= 3
    cluster.finish()


@pytest.mark.parametrize("users", ["aaa", "aab", "abc"])
def test_a_prompt_that_waits_for_pages_holds_no_small_one_back(users):
    cluster = Counting(pages=128)
    [running] = cluster.ask("running", [sequence(2400, 200, start=1)], users[0])
    cluster.steps_until(lambda: running.output)
    [waiting] = cluster.ask("waiting", [sequence(2400, 2, start=2)], users[1])
    for number in range(8):
        [chat] = cluster.ask(f"chat-{number}", [sequence(20, 220, start=number)], users[2])
        assert cluster.steps_until(lambda: chat.output) <= 3  # noqa: B023
    cluster.steps_until(lambda: len(running.output) == 200)
    # One user's short prompts go first by right, and so keep their pages until they end.
    limit = 25 if users == "aaa" else 2
    assert cluster.steps_until(lambda: waiting.holder.computing is not None) <= limit
    cluster.finish()


def test_a_short_prompt_gives_way_to_every_long_one_that_it_passed():
    cluster = Counting(pages=128)
    [running] = cluster.ask("running", [sequence(2400, 200, start=1)], "a")
    cluster.steps_until(lambda: running.output)
    [first] = cluster.ask("first", [sequence(3600, 2, start=2)], "b")
    [second] = cluster.ask("second", [sequence(3700, 2, start=3)], "c")
    cluster.advance()
    [short] = cluster.ask("short", [sequence(450, 1500, start=4)], "a")
    cluster.steps_until(lambda: short.output)
    [number] = [number for number, seq in cluster.router.seqs.items() if seq is first]
    cluster.router.abort(number, cluster.now)
    cluster.steps_until(lambda: len(running.output) == 200)
    assert cluster.steps_until(lambda: second.output) <= 16


def test_users_take_turns_with_their_prompts():
    cluster = Counting(step_tokens=64)
    for number, item in enumerate(inputs(60, 64)):
        cluster.ask(f"short-{number}", [item], "many")
    [long] = cluster.ask("long", [sequence(640, 1)], "one")
    assert 19 <= cluster.steps_until(lambda: long.output) <= 21
    cluster.finish()


def test_a_large_request_ends_though_small_ones_never_stop_coming():
    cluster, number = Counting(step_tokens=64, max_num_seqs=8), 0
    seqs = cluster.ask("large", long_answers(4, tokens=6), n=8)
    while any(seq.number in cluster.router.seqs for seq in seqs):
        while len(cluster.router.seqs) < 48:
            cluster.ask(f"small-{(number := number + 1)}", [sequence(8, 4, start=number)])
        cluster.advance()
        assert number < 3000
    cluster.finish()


def test_streams_beyond_the_steps_tokens_take_turns():
    cluster = Counting(step_tokens=8, max_num_seqs=32)
    seqs = [cluster.ask(f"r{n}", [item])[0] for n, item in enumerate(long_answers(20, 2, 200))]
    cluster.steps_until(lambda: all(seq.output for seq in seqs))
    for _ in range(5):
        before = [len(seq.output) for seq in seqs]
        for _ in range(3):
            cluster.advance()
        assert sum(len(seq.output) for seq in seqs) == sum(before) + 3 * 8
        assert all(len(seq.output) > had for seq, had in zip(seqs, before, strict=True))
    cluster.finish()


def test_large_requests_fill_the_queue_only_for_other_large_ones():
    cluster = Counting(max_queued=100)
    for name in "ab":
        cluster.ask(name, inputs(60))
    with pytest.raises(RequestError) as refusal:
        cluster.ask("c", inputs(60))
    assert refusal.value.status == 429
    cluster.ask("small", inputs(5))
    cluster.ask("another user's", inputs(60), "other")
    cluster.finish()


def test_a_worker_that_cannot_preempt_keeps_seats_for_other_requests():
    cluster = Counting(max_num_seqs=16)
    member = cluster.router.workers["both"]
    member.info = replace(member.info, abilities=member.info.abilities - {"share"})
    cluster.ask("large", long_answers(1), n=32)
    for _ in range(4):
        cluster.advance()
    assert len(member.legs) == 14
    cluster.finish()


def test_generated_tokens_count_as_load():
    cluster = Counting()
    [seq] = cluster.ask("r", [sequence(10, 60)])
    cluster.steps_until(lambda: len(seq.output) == 50)
    assert cluster.router.workers["both"].context_tokens == 60
    cluster.finish()


def test_no_salt_makes_a_root_key_equal_a_pages_key():
    fingerprint, tokens = bytes(32), list(range(32))
    root, packed = (
        root_key(fingerprint, Scope(salt=b"")),
        b"".join(t.to_bytes(4, "little") for t in tokens),
    )
    assert root_key(fingerprint, Scope(salt=packed)) != page_keys(root, tokens)[0]
    assert root_key(root, Scope(salt=packed)) != page_keys(root, tokens)[0]
    assert root_key(root, Scope(salt=b"\x20" + packed)) != tail_key(root, tokens, b"")
