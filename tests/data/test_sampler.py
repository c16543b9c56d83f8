import random

import numpy as np

from launcher.data.random_keys import key, mix, uniforms
from launcher.data.sampler import TrainSampler, growing_sizes, validation_requests


def global_batch(samples, batch, micro, ranks, step, seed=0):
    """Return (sample index, random key) for every sample of a step, gathered over all ranks."""
    samplers = [TrainSampler(samples, batch, micro, [8], seed, rank, ranks) for rank in range(ranks)]
    requests = [request for sampler in samplers for request in sampler.batch_requests(range(step, step + 1))]
    assert all(0 < len(request.indices) <= (micro or batch) for request in requests)
    return [pair for request in requests for pair in zip(request.indices.tolist(), request.keys.tolist(), strict=True)]


def test_a_step_has_the_same_samples_and_draws_however_it_is_split():
    rng = random.Random(0)
    for _ in range(200):
        batch = rng.randrange(1, 40)
        samples, ranks, step = rng.randrange(batch, 200), rng.randrange(1, batch + 1), rng.randrange(50)
        micro = rng.choice([None, 1, 3, 7])
        assert global_batch(samples, batch, micro, ranks, step) == global_batch(samples, batch, None, 1, step)


def test_an_epoch_repeats_no_sample_and_each_epoch_and_seed_has_its_own_order():
    epochs = [
        [index for step in range(first, first + 10) for index, _ in global_batch(103, 10, None, 3, step, seed)]
        for first, seed in ((0, 0), (10, 0), (0, 1))
    ]
    assert [len(set(epoch)) for epoch in epochs] == [100] * 3
    assert len({tuple(epoch) for epoch in epochs}) == 3


def test_validation_gives_each_sample_to_one_rank():
    rng = random.Random(0)
    for _ in range(200):
        samples, batch, ranks = rng.randrange(1, 60), rng.randrange(1, 9), rng.randrange(1, 9)
        limit = rng.choice([None, 9])
        requests = [
            request for rank in range(ranks) for request in validation_requests(samples, limit, batch, 8, rank, ranks)
        ]
        seen = np.concatenate([request.indices for request in requests]).tolist()
        assert len(seen) == len(set(seen)) == min(samples, limit or samples) and max(seen) < samples


def test_the_draws_are_splitmix64s_and_uniform():
    # These are the reference generator's first outputs from a state of 0. Stored runs depend on them to resume.
    assert mix(key(), np.arange(2, dtype=np.uint64)).tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]
    drawn = uniforms(mix(key(1), np.arange(20_000, dtype=np.uint64)), 4)
    assert np.abs(drawn.mean(0) - 0.5).max() < 0.01
    assert np.abs(np.corrcoef(drawn.T) - np.eye(4)).max() < 0.03


def test_images_only_grow_and_end_at_their_full_size():
    assert growing_sizes(128, 192, [0.5, 0.8], 10) == [128] * 5 + [160] * 3 + [192] * 2
    rng = random.Random(0)
    for _ in range(200):
        first, last = sorted(rng.randrange(1, 400) for _ in range(2))
        sizes = growing_sizes(first, last, sorted([rng.random(), rng.random()]), epochs := rng.randrange(1, 50))
        assert len(sizes) == epochs and sizes == sorted(sizes) and first <= sizes[0] and sizes[-1] == last
