"""Who encodes what, and when nobody has to."""

import pytest
from msgspec.structs import replace

from baton.errors import RequestError
from baton.protocol.messages import ClearCache, ClearMedia
from baton.protocol.sequence import Scope
from baton.router.router import ENCODER_SECONDS, UNPLACED_SECONDS
from tests.support.rules import CheckedSimulation
from tests.support.simulation import FakeWorker, Simulation, sequence, with_media


def cluster(*roles, **options):
    workers = [FakeWorker(f"{role}{i}", role) for i, role in enumerate(roles)]
    return CheckedSimulation(*workers, **options), *workers


def question(picture=1, rows=60, last=0):
    item = with_media(sequence(rows + 20), (picture, 5, rows))
    return replace(item, prompt=(*item.prompt[:-8], *[last] * 8))


def serve(sim, item):
    seq = sim.submit(item)
    sim.finish()
    return [(leg.stage, leg.worker.info.id) for leg in seq.legs]


def test_a_picture_passes_through_three_workers():
    sim, *_ = cluster("encode", "prefill", "decode")
    legs = [(stage, f"{stage}{i}") for i, stage in enumerate(["encode", "prefill", "decode"])]
    assert serve(sim, question()) == legs


def test_without_encoders_the_worker_that_prefills_encodes():
    sim, *_ = cluster("prefill", "prefill", "decode")
    (_, encoder), (_, prefiller), _ = serve(sim, question())
    assert encoder == prefiller


def test_a_decode_worker_that_prefills_has_another_encode():
    sim, *_ = cluster("prefill", "decode", split="never")
    assert serve(sim, question()) == [("encode", "prefill0"), ("both", "decode1")]


def test_the_items_of_a_request_spread_and_an_equal_one_is_encoded_once():
    sim, first, second, _ = cluster("encode", "encode", "both")
    serve(sim, with_media(sequence(150), (1, 3, 40), (2, 50, 40), (1, 100, 40)))
    assert (first.rows_encoded, second.rows_encoded) == (40, 40)


def test_requests_that_come_together_share_one_encoding():
    sim, *workers = cluster("encode", "encode", "both", "both")
    for salt in b"abcd":
        sim.submit(replace(question(), scope=Scope(salt=bytes([salt]))))
    sim.finish()
    assert sum(worker.rows_encoded for worker in workers) == 60


@pytest.mark.parametrize("rows", [26, 57, 58, 59, 60])
def test_an_item_whose_pages_are_cached_is_not_encoded_wherever_it_ends(rows):
    sim, encoder, _ = cluster("encode", "both")
    serve(sim, question(rows=rows))
    encoder.inbox.append(ClearMedia())
    assert serve(sim, question(rows=rows, last=1)) == [("both", "both1")]


def test_cached_embeddings_are_found_where_they_are_and_made_again_once_gone():
    sim, first, second, worker = cluster("encode", "encode", "both")
    sim.submit(question(2))
    serve(sim, question())
    assert (first.rows_encoded, second.rows_encoded) == (60, 60)
    for picture in (1, 2):
        worker.inbox.append(ClearCache())
        serve(sim, question(picture))
    assert (first.rows_encoded, second.rows_encoded) == (60, 60)

    worker.inbox.append(ClearCache())
    seq = sim.submit(question())
    sim.run(lambda: seq.encodes.legs())
    encoder = sim.workers[seq.encodes.legs()[0].worker.info.id]
    encoder.inbox.appendleft(ClearMedia())  # after the router has counted on it
    sim.finish()
    assert first.rows_encoded + second.rows_encoded == 180


def test_the_cache_is_bounded_and_what_can_never_fit_is_refused():
    sim, encoder, _ = cluster("encode", "both")
    for picture in range(5):
        sim.submit(question(picture))
    sim.finish()
    assert encoder.engine.load().embeddings.cached == 4
    assert len(sim.router.workers["encode0"].embeddings) == 2

    with pytest.raises(RequestError, match="--mm-cache-gb"):
        sim.submit(question(rows=130))


def test_pictures_that_wait_for_an_encoder_hold_up_no_text():
    sim, encoder, _ = cluster("encode", "both")
    for picture in range(12):
        sim.submit(question(picture))
    sim.run(frozen=[(sim.encode, encoder)])
    text = sim.submit(sequence(200, start=7))
    sim.run(frozen=[(sim.encode, encoder)])
    assert len(text.output) == 8
    sim.finish()


def test_a_prompt_asks_for_a_few_items_at_a_time():
    sim, encoder, _ = cluster("encode", "both")
    seq = sim.submit(with_media(sequence(200), *((n, 6 * n, 4) for n in range(30))))
    sim.run(frozen=[(sim.encode, encoder)])
    assert len(seq.encodes.legs()) == 8
    sim.finish()
    assert encoder.rows_encoded == 120


def test_the_encoders_backlog_counts_as_waiting():
    sim, encoder, holder = cluster("encode", "both", max_queue_seconds=15)
    seq = sim.submit(question())
    sim.run(lambda: any(leg.computing is not None for leg in seq.encodes.legs()))
    sim.now += 10
    sim.run(frozen=[(sim.pull, holder)])  # so that the router hears from the encoder first
    sim.finish()
    for picture in (2, 3):
        assert sim.submit(question(picture)).holder.reason.ttft == pytest.approx(10 * (picture - 1))
        sim.run(frozen=[(sim.encode, encoder)])
    with pytest.raises(RequestError, match="would wait about 20 s"):
        sim.submit(question(4))


def test_a_dead_encoder_s_replacement_is_awaited_but_not_for_ever():
    sim, encoder, worker = cluster("encode", "both")
    seq = sim.submit(question())
    sim.run(lambda: encoder.rows_encoded)
    sim.tick(UNPLACED_SECONDS + 1)
    sim.kill(encoder)
    sim.tick()
    sim.run()
    assert (worker.rows_encoded, seq.output) == (0, [])
    sim.tick(ENCODER_SECONDS)
    sim.finish()
    assert worker.rows_encoded == 60


def test_a_drained_encoder_is_not_waited_for():
    sim, encoder, _ = cluster("encode", "both")
    sim.router.drain("encode0", sim.now)
    sim.run()
    assert (sim.drained, serve(sim, question())[0]) == ([encoder], ("encode", "both1"))


def test_encoding_outlives_the_worker_that_asked_for_it():
    sim, encoder, *_ = cluster("encode", "both", "both")
    seq = sim.submit(question())
    sim.run(lambda: encoder.rows_encoded)
    sim.kill(sim.workers[seq.holder.worker.info.id])
    sim.finish()
    assert encoder.rows_encoded == 60


def test_a_whole_item_is_not_kept_leased_for_a_holder_that_has_gone():
    sim, encoder, worker = cluster("encode", "both")
    sim.submit(question())
    sim.run(lambda: encoder.rows_encoded)
    sim.kill(worker)
    sim.run()
    assert encoder.is_empty()
    sim.join(FakeWorker("next", "both"))
    sim.finish()
    assert encoder.rows_encoded == 60


def test_an_item_that_kills_encoders_is_failed_alone():
    sim, encoder, _ = cluster("encode", "both")
    poison, innocent = sim.submit(question(1)), sim.submit(question(2))

    def is_fatal():
        return any(leg.computing is not None for leg in poison.encodes.legs())

    for number in range(3):
        assert sim.run(is_fatal)
        sim.kill(encoder)
        sim.join(encoder := FakeWorker(f"next{number}", "encode"))
    sim.finish()
    assert (poison.error.status, innocent.error) == (500, None)


def test_with_no_worker_to_encode_a_request_fails_at_its_deadline():
    sim = Simulation(FakeWorker("d", "decode"))
    seq = sim.submit(question())
    sim.run()
    sim.tick(UNPLACED_SECONDS + 1)
    sim.finish()
    assert seq.error.status == 503


def test_the_media_that_a_frontend_keeps_is_bounded():
    sim, _ = cluster("both", max_media_bytes=32)
    sim.submit(question())
    with pytest.raises(RequestError, match="too much media"):
        sim.submit(question(2))
    sim.finish()
    assert serve(sim, question(2))
