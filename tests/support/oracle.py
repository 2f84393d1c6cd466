"""The exact stream in plain Python integers and fractions, and a check of any kernels against it."""

import math
import random
from fractions import Fraction

import torch

# Each float format's significant bits and smallest normal exponent.
FORMATS = {
    torch.float64: (53, -1022),
    torch.float32: (24, -126),
    torch.bfloat16: (8, -126),
    torch.float16: (11, -14),
}


def nearest(value, dtype):
    """The float of that type nearest to `value`, ties to even."""
    bits, least = FORMATS[dtype]
    unit = Fraction(2) ** (max(math.frexp(value)[1] - 1, least) - bits + 1)
    return float(round(Fraction(value) / unit) * unit)


def wrapped(integer):
    return (integer + 2**31) % 2**32 - 2**31


def encoded(value, bits):
    return round(Fraction(value) * 2**bits)


def decoded(integer, bits, dtype):
    """Sixteen-bit floats are reached through fp32."""
    wide = torch.float64 if dtype == torch.float64 else torch.float32
    return nearest(nearest(Fraction(integer, 2**bits), wide), dtype)


def checksum(integers):
    return wrapped(sum(x + x * x for x in integers))


def check_couple(kernels, device, dtype, size, bits):
    rng, scale = random.Random(size + bits), 2.0**bits
    most = min(29, bits + 14)  # so that sums fit both int32 and fp16

    def draw():
        """Of every magnitude, and half of them ties."""
        whole = rng.randint(-(limit := 2 ** rng.randint(0, most)), limit)
        return nearest((whole + rng.choice([0.5, rng.random()])) / scale, dtype)

    updates = [draw() for _ in range(size)]
    states = [rng.randint(-(limit := 2 ** rng.randint(0, most)), limit) for _ in range(size)]
    steps = [encoded(update, bits) for update in updates]
    totals = [state + step for state, step in zip(states, steps, strict=True)]
    update = torch.tensor(updates, dtype=torch.float64).to(dtype).to(device)
    state = torch.tensor(states, dtype=torch.int32).to(device)
    total, floats, record = torch.empty_like(state), torch.empty_like(update), state.new_zeros(4)

    kernels.couple(state, update, total, floats, record, scale, False, 2)
    assert (state.tolist(), total.tolist()) == (states, totals)
    assert floats.tolist() == [decoded(x, bits, dtype) for x in totals]
    peaks = [nearest(max(map(abs, values)), torch.float32) for values in (updates, states)]
    assert record.cpu()[:2].view(torch.float32).tolist() == peaks

    kernels.couple(total, update, None, None, record, scale, True, 3)
    assert total.tolist() == states
    assert record.tolist()[2:] == [checksum(states)] * 2

    kernels.couple(state, None, None, floats, None, scale, False, None)
    assert floats.tolist() == [decoded(x, bits, dtype) for x in states]
    kernels.couple(None, update, total, None, record, scale, False, None)
    assert total.tolist() == steps
    kernels.couple(None, update, None, None, record, scale, False, 3)
    assert record.tolist()[3] == checksum(states + steps)

    total.copy_(state)
    kernels.couple(total, update, total, floats, in_place := state.new_zeros(4), scale, False, 2)
    assert (total.tolist(), floats.tolist()) == (totals, [decoded(x, bits, dtype) for x in totals])
    assert in_place.cpu()[:2].view(torch.float32).tolist() == peaks
    assert in_place.tolist()[2] == checksum(states)

    for bad in (-math.inf, math.nan):
        update[rng.randrange(size)] = bad
        kernels.couple(state, update, total, None, record, scale, False, None)
        assert repr(record.cpu()[:1].view(torch.float32).item()) == repr(abs(bad))


def check_add_and_cast(kernels, device, dtype, size):
    rng = random.Random(size)
    pairs = [
        [nearest(rng.gauss(0, 2 ** rng.randint(-30, 10)), torch.float32) for _ in "ab"] for _ in range(size)
    ]
    pairs += [[1.0, 2.0 ** -FORMATS[dtype][0] * odd] for odd in (1, 3)]  # ties
    sums = [nearest(Fraction(a) + Fraction(b), torch.float32) for a, b in pairs]
    first, second = (torch.tensor([*column, math.nan]).to(device) for column in zip(*pairs, strict=True))
    total, cast = (tensor.tolist() for tensor in kernels.add_and_cast(first, second, dtype))
    assert math.isnan(total.pop()) and math.isnan(cast.pop())
    assert (total, cast) == (sums, [nearest(value, dtype) for value in sums])
