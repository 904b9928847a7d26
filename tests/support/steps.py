"""Short ways to give a back end one step."""

from baton.backends.batch import Chunk, SampleRequest, flatten, make_batch
from baton.backends.outputs import PendingStep
from baton.protocol.model import ModelConfig, Rope

ONE_TABLE = ModelConfig(1, 1, 1, 1, 1, 1, 2, 1 << 20, 0.0, Rope(1.0), True)


def sample_after(sampling, tokens, prompt_length):
    return SampleRequest(sampling, len(tokens), prompt_length, tokens)


def run_step(backend, chunks):
    return backend.submit(make_batch(chunks, backend.fingerprint.config)).result()


def collect(sampler, chunks, hidden, masks):
    """The outputs of a step whose forward pass has been computed."""
    masks = {number: [mask] for number, mask in masks.items()}
    return PendingStep(chunks, lambda: hidden, sampler).sample(masks).outputs(hidden)


def step_logits(backend, chunks, wanted):
    """Of the native back end, for the last `wanted[i]` rows of each chunk."""
    return backend.logits(flatten(chunks, backend.fingerprint.config, wanted))


def device_step(sequences, device, config=ONE_TABLE):
    """Each sequence is text: its tokens, first position, pages and count of wanted rows."""
    from baton.backends.torch.step import to_device

    chunks = [Chunk(*sequence[:3]) for sequence in sequences]
    return to_device(
        flatten(chunks, config, [sequence[3] for sequence in sequences]), config, device
    )
