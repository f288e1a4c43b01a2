"""Says whether today's results are a release's."""

import numpy as np

from loaders.resume.state import parse_state

LARGEST_LATENT_SIDE = 4  # among the stored arrays that the programs read


def assert_equal(now, then, where):
    assert now == then, f"{where} is {now!r}, and was {then!r}"


def assert_alike(now, then, exact=False, where=""):
    """Pixels may differ by rounding, unless `exact` is set. All else is equal."""
    assert_equal(type(now), type(then), where)
    if isinstance(then, dict):
        assert_equal(now.keys(), then.keys(), where)
        for name in then:
            assert_alike(now[name], then[name], exact, f"{where}/{name}")
    elif isinstance(then, list):
        assert_equal(len(now), len(then), f"{where}, length")
        for place, (one, other) in enumerate(zip(now, then)):
            assert_alike(one, other, exact, f"{where}/{place}")
    elif isinstance(then, tuple):
        assert_tensors_alike(now, then, exact, where)
    else:
        assert_equal(now, then, where)


def assert_tensors_alike(now, then, exact, where):
    kind, values = now
    released_kind, released_values = then
    assert_equal(kind, released_kind, where)
    assert_equal(values.shape, released_values.shape, f"{where}, shape")
    if exact or not is_pixels(released_values):
        assert np.array_equal(values, released_values), f"{where} has other values"
        return
    error = np.sqrt(np.mean((values - released_values) ** 2))
    assert error <= pixel_range(kind, released_values) / 100, f"{where} differs by {error:.3g}"  # 40 dB


def is_pixels(values):
    long_sides = [side for side in values.shape if side > LARGEST_LATENT_SIDE]
    return values.ndim >= 3 and len(long_sides) >= 2


def pixel_range(kind, values):
    if "uint8" in kind:
        return 255
    if values.min() < 0:
        return 2
    return 1


def without(mapping, *names):
    return {name: value for name, value in mapping.items() if name not in names}


def assert_states_alike(now, then):
    """A state's descriptions of sets may differ. They are checked by loading them."""
    assert_equal(now["version"], 3, "the state's version")
    now = parse_state(now)
    then = parse_state(then)
    assert_equal(without(now.fingerprint, *then.unrecorded), then.fingerprint, "the fingerprint")
    assert_equal(now.position[:3], then.position[:3], "the position")
    assert_equal(now.first_step, then.first_step, "the step of the last change")
    assert_equal(without_sets(now), without_sets(then), "the earlier stretches")


def without_sets(state):
    return [stretch._replace(set=None) for stretch in state.earlier]


def assert_reports_alike(now, then):
    """Today's loader may have more of them."""
    for name in then:
        assert_equal(now.get(name), then[name], f"the loader's {name}")
