"""Every form of Resize has a verdict and a gradient."""

import pytest

from support.forms import floats, form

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
