"""Small models and batches for the trainer's tests."""

import numpy as np

from support.models import parse


def normal(*shape, seed=0, scale=1.0):
    return np.random.default_rng([seed, *shape]).normal(0, scale, shape).astype(np.float32)


def linear(ending="Identity(z)", batch="N"):
    return parse(
        f"(float[{batch}, 5] x) => (float[{batch}, 3] y) {{ z = Gemm<transB = 1>(x, w, b) "
        f"y = {ending} }}",
        w=normal(3, 5),
        b=normal(3),
    )


def pixelwise():
    """Its output is smaller than its input, by sizes that only a run can tell."""
    return parse(
        "(float[N, 2, H, W] x) => (float[N, 3, ?, ?] y) { y = Conv(x, w, b) }",
        w=normal(3, 2, 3, 3),
        b=normal(3),
    )


def classifier(dropout=0.25, channels=2):
    return parse(
        f"(float[N, {channels}, H, W] x) => (float[N, 3] y)"
        """{
            [conv] a = Conv<pads = [1, 1, 1, 1]>(x, conv_w)
            [norm] b = BatchNormalization(a, norm_scale, norm_shift, norm_mean, norm_var)
            [tanh] c = Tanh(b)
            [pool] d = GlobalAveragePool(c)
            [flat] e = Flatten(d)
            [drop] f = Dropout(e, ratio, training)
            [head] y = Gemm<transB = 1>(f, head_w, head_b)
        }""",
        conv_w=normal(8, channels, 3, 3, scale=0.3),
        norm_scale=1 + normal(8, seed=1, scale=0.1),
        norm_shift=normal(8, seed=2, scale=0.1),
        norm_mean=normal(8, seed=3, scale=0.1),
        norm_var=1 + normal(8, seed=4, scale=0.1),
        ratio=np.array(dropout, np.float32),
        training=np.array(True),
        head_w=normal(3, 8, scale=0.5),
        head_b=normal(3, scale=0.1),
    )


def batch(step, size=6):
    """For `classifier`. The label shifts the image, so that there is something to learn."""
    labels = np.random.default_rng(step).integers(0, 3, size)
    shift = (labels - 1).astype(np.float32).reshape(-1, 1, 1, 1)
    return {"x": normal(size, 2, 5, 5, seed=step) + shift}, labels


def train(trainer, steps):
    return [trainer.step(*batch(step)) for step in steps]


def bits(arrays):
    return {name: array.tobytes() for name, array in arrays.items()}


def saved(trainer, folder):
    """The whole state, the optimizer's included."""
    trainer.save(folder / "state.ckpt")
    return (folder / "state.ckpt").read_bytes()


def two_layers(*, trained, norm):
    """The filter's root mean square is 0.5. A trained one has a direction that stands out."""
    w = normal(32, 32) + trained * normal(32, 1, seed=1) * normal(1, 32, seed=2)
    middle = "BatchNormalization(a, s, b, m, v)" if norm else "Identity(a)"
    ones = np.ones(32, np.float32)
    statistics = {"s": ones, "b": normal(32), "m": normal(32, seed=1), "v": 2 * ones}
    return parse(
        f"(float[N, 32, 2, 2] x) => (float[N, 5] y) {{ a = Conv(x, w) n = {middle} t = Tanh(n) "
        "p = GlobalAveragePool(t) f = Flatten(p) y = MatMul(f, head) }",
        w=(w * 0.5 / np.sqrt(np.square(w).mean())).reshape(32, 32, 1, 1),
        head=normal(32, 5),
        **(statistics if norm else {}),
    )
