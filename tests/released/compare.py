"""Says whether today's results are a release's."""

import numpy as np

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
    assert_equal(now["version"], 2, "the state's version")
    assert_equal(now["fingerprint"], then["fingerprint"], "the fingerprint")
    if then["version"] == 1:
        assert_equal(now["order"], 2, "the state's order")
        assert_equal(without(now, "version", "order", "set"), without(then, "version"), "the state")
    else:
        assert_equal(without_sets(now), without_sets(then), "the state")


def without_sets(state):
    earlier = [without(stretch, "set") for stretch in state.get("earlier", [])]
    return {**without(state, "set"), "earlier": earlier}


def assert_reports_alike(now, then):
    """Today's loader may have more of them."""
    for name in then:
        assert_equal(now.get(name), then[name], f"the loader's {name}")
