"""Every form of Resize has a verdict and a gradient."""

import numpy as np
import pytest

from support.forms import floats, form, run_by_name, verdict
from support.models import parse

pytestmark = pytest.mark.host_only

IMAGE = (2, 2, 5, 7)
COORDINATES = "coordinate_transformation_mode"
CROP = f'{COORDINATES}="tf_crop_and_resize", extrapolation_value=3.0'


def resize(options, *, x=IMAGE, **lists):
    given = ", ".join(name if name in lists else '""' for name in ("roi", "scales", "sizes"))
    return form(f"y = Resize<{options}>(x, {given})", x=x, **lists)


FORMS = [
    *(
        resize(f'mode="cubic", {COORDINATES}="{mode}"', scales=floats(1, 1, 1.7, 0.6))
        for mode in ("half_pixel", "half_pixel_symmetric", "align_corners", "asymmetric")
    ),
    resize(f'mode="cubic", {COORDINATES}="pytorch_half_pixel"', sizes=[2, 2, 1, 9]),
    resize('mode="cubic", exclude_outside=1, cubic_coeff_a=-0.5', sizes=[2, 2, 8, 4]),
    resize('mode="cubic", axes=[0, 1]', x=(5, 7), sizes=[8, 4]),
    # The height stays, but is resampled unless the width stays too.
    resize('mode="cubic", axes=[3, 2]', scales=floats(2, 1.1)),
    resize('mode="cubic", axes=[2, 3]', scales=floats(1.1, 1.1)),
    resize('mode="cubic", antialias=1, exclude_outside=1', sizes=[2, 2, 2, 3]),
    resize('mode="cubic", antialias=1', scales=floats(1, 1, 1.5, 0.4)),
    resize('mode="linear", antialias=1', scales=floats(1, 1, 1.1, 0.4)),
    resize('mode="linear", antialias=1, axes=[1, 2]', x=(1, 5, 7, 2), sizes=[2, 3]),
    resize('mode="linear", antialias=1, axes=[2, 3, 4]', x=(1, 2, 4, 5, 7), sizes=[3, 2, 9]),
    resize('mode="nearest", exclude_outside=0, axes=[1]', sizes=[5]),
    *(
        each
        for mode in ("nearest", "linear", "cubic")
        for each in (
            resize(
                f'mode="{mode}", {CROP}, axes=[2, 3]',
                roi=floats(-0.2, 0.3, 0.7, 1.2),
                sizes=[8, 4],
            ),
            *(
                resize(
                    f'mode="{mode}", keep_aspect_ratio_policy="{policy}", axes=[2, 3]', sizes=[9, 4]
                )
                for policy in ("not_larger", "not_smaller")
            ),
        )
    ),
    form('y = Upsample<mode="linear">(x, s)', 9, x=IMAGE, s=floats(1, 1, 2, 1.5)),
    form('y = Resize<mode="linear">(x, s)', 10, x=IMAGE, s=floats(1, 1, 0.6, 1.5)),
]


@pytest.mark.parametrize("each", FORMS)
def test_gradient(each):
    each.check_gradient(dynamic=True)


@pytest.mark.parametrize("each", FORMS)
def test_verdict(each):
    each.check_verdict()


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_the_bound_follows_the_cells_nearby_and_not_the_largest(mode):
    x = np.ones((1, 1, 4, 512), np.float32)
    x[..., 0] = 1e6
    model = parse(
        f'(float[1, 1, 4, 512] x) => (y) {{ y = Resize<mode="{mode}">(x, , s) }}',
        s=floats(1, 1, 1, 1.7),
    )
    trace = {"x": x} | run_by_name(model, {"x": x})
    assert verdict(model, trace) == "pass"
    trace["y"][..., 800] += 0.01
    assert verdict(model, trace) == "fail"


@pytest.mark.parametrize("options", ['mode="linear"', 'mode="linear", antialias=1'])
def test_integers_may_be_rounded_either_way(options):
    x = np.random.default_rng(0).integers(9, 200, (1, 2, 6, 7), np.uint8)
    text = f"(uint8[1, 2, 6, 7] x) => (y) {{ y = Resize<{options}>(x, , s) }}"
    model = parse(text, s=floats(1, 1, 1.5, 0.6))
    trace = {"x": x} | run_by_name(model, {"x": x})
    assert verdict(model, trace) == "pass"
    trace["y"][0, 0, 3, 2] += 3
    assert verdict(model, trace) == "fail"


@pytest.mark.parametrize("dtype", ["float", "double"])  # Only the first becomes NearestInterp.
def test_a_nearest_cell_may_differ_only_at_a_tie(dtype):
    """Output 41 of 82 lies exactly on cell 1 of 2, but 41 times float32(1 / 41) is below it."""
    options = f'{COORDINATES}="asymmetric", nearest_mode="floor"'

    def judged(size, out, cells):
        x = np.arange(size, dtype=np.float32 if dtype == "float" else np.float64)
        text = f"({dtype}[{size}] x) => (y) {{ y = Resize<{options}>(x, , , n) }}"
        return verdict(parse(text, n=np.array([out])), {"x": x, "y": x[cells]})

    j = np.arange(82)
    by_reciprocal = (j.astype(np.float32) * np.float32(2 / 82)).astype(int)
    assert by_reciprocal[41] == 0
    assert judged(2, 82, j // 41) == judged(2, 82, by_reciprocal) == "pass"
    assert judged(2, 82, j // 43) == "fail"
    assert judged(2, 4, [0, 0, 0, 1]) == "fail"


def test_a_place_on_the_edge_of_a_crop_may_be_outside():
    options = f'mode="linear", {CROP}'
    model = parse(
        f"(float[2] x) => (y) {{ y = Resize<{options}>(x, r, , n) }}",
        r=floats(0.5, 1),
        n=np.array([3]),
    )
    found = [
        verdict(model, {"x": floats(0, 8), "y": floats(*y)})
        for y in ((4, 6, 8), (4, 6, 3), (3, 6, 8))
    ]
    assert found == ["pass", "pass", "fail"]
