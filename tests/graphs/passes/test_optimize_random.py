"""Random networks of small integers, on which no order of summation can change a bit."""

import numpy as np
import pytest

import ortgrad
from ortgrad.graphs.ir.network import Network
from support.data import ints
from support.models import bare_session
from support.optimized import assert_close, assert_unchanged

pytestmark = pytest.mark.host_only
CHANNELS = 4


class RandomNetwork:
    """Every map has the input's shape, so any two can meet. Each layer's gain is bounded."""

    def __init__(self, seed):
        self.random, self.net = np.random.default_rng(seed), Network("random")
        self.spatial = self.pick([1, 2, 2, 3])
        self.sizes = [self.pick([2, 3, 4]) for _ in range(self.spatial)]
        names = self.pick([self.sizes, list("DHW"[: self.spatial])])
        self.maps = [self.net.input("x", [self.pick(["N", 2]), CHANNELS, *names])]
        self.rate = self.net.input("rate", [])

    def pick(self, items):
        return items[self.random.integers(len(items))]

    def map(self):
        return self.pick(self.maps[-2:] if self.random.random() < 0.7 else self.maps)

    def floats(self, *shape, low=-1, high=1):
        array = self.random.integers(low, high + 1, shape).astype(np.float32)
        return self.net.constant("c", array)

    def integers(self, *items):
        return self.net.constant("list", np.array(items, np.int64))

    def conv(self, x, channels=CHANNELS):
        op_type = self.pick(["Conv", "Conv", "ConvTranspose"]) if channels == CHANNELS else "Conv"
        size = self.pick([1, 3])
        w = self.floats(CHANNELS, channels, *[size] * self.spatial)
        bias = [self.floats(CHANNELS)] * self.pick([0, 1])
        return self.net(op_type, x, w, *bias, pads=[size // 2] * 2 * self.spatial)

    def norm(self, x):
        parts = [self.floats(CHANNELS) for _ in range(3)] + [self.floats(CHANNELS, low=1)]
        return self.net("BatchNormalization", self.conv(x), *parts, epsilon=0.0)

    def bias(self, x):
        lengths = self.pick([[CHANNELS], [1, CHANNELS], [1]])
        other = self.pick([self.floats(*lengths, *[1] * self.spatial), self.floats(), self.rate])
        return self.net(self.pick(["Add", "Add", "Sub", "Mul"]), self.conv(x), other)

    def combine(self, x):
        inputs = [self.pick([self.conv, self.norm, lambda x: x])(x), self.map()][
            :: self.pick([1, -1])
        ]
        return self.net(self.pick(["Add", "Add", "Add", "Sub", "Max", "Mul", "Sum"]), *inputs)

    def gate(self, x):
        return self.net("Where", self.net("Greater", self.map(), self.floats()), x, self.floats())

    def excite(self, x):
        axes = self.pick([range(2, 2 + self.spatial), [1], [-1], [0, 2]])
        total = self.net("ReduceSum", x, self.integers(*axes))
        spread = self.pick([total, self.net("Expand", total, self.net("Shape", self.map()))])
        return self.net("Add", self.net("Neg", spread), self.map())

    def pool(self, x):
        return self.net("MaxPool", x, kernel_shape=[3] * self.spatial, pads=[1, 1] * self.spatial)

    def join(self, x):
        both = self.net("Concat", x, self.map(), axis=1)
        first, second = self.net.several(2, "Split", both, self.integers(3, 5), axis=1)
        return self.conv(self.net("Concat", second, first, axis=1), 2 * CHANNELS)

    def shift(self, x):
        axis, pads = self.random.integers(1, self.spatial + 2), [0] * 2 * (self.spatial + 2)
        pads[axis] = 1
        padded = self.net("Pad", x, self.integers(*pads))
        return self.net("Slice", padded, *map(self.integers, (0, -1, axis)))

    def resize(self, x):
        scales = self.net.constant("s", np.array([1, 1] + [2] * self.spatial, np.float32))
        large = self.conv(self.net("Resize", x, None, scales))
        return self.net("Resize", large, None, None, self.net("Shape", self.map()))

    def mix(self, x):
        order = [0, *range(2, self.spatial + 2), 1]
        rows = self.net("MatMul", self.net("Transpose", x, perm=order), self.floats(4, 4))
        return self.net("Transpose", rows, perm=np.argsort(order).tolist())

    def relate(self, x):
        """Multiplies maps as matrices, as a non-local block does."""
        order = [*range(self.spatial), self.spatial + 1, self.spatial]
        turned = self.net("Transpose", self.net("Sign", self.conv(x)), perm=order)
        scores = self.net("MatMul", self.net("Sign", self.map()), turned)
        return self.conv(self.net("MatMul", scores, self.map()))

    def finish(self):
        layers = [self.conv, self.norm, self.bias, self.gate, self.excite, self.pool, self.join]
        layers += [self.shift, self.resize, self.mix, self.relate, *[self.combine] * 3]
        inner = []
        for layer in [self.conv, *(self.pick(layers) for _ in range(9))]:
            inner.append(layer(self.map()))
            y = self.pick([self.net("Relu", inner[-1]), inner[-1]])
            bounds = self.floats(low=-3, high=0), self.floats(low=2, high=5)
            self.maps.append(self.net("Clip", y, *bounds))
        return self.net.finish(y=self.maps[-1], other=self.pick(inner + self.maps))

    def feeds(self):
        x = self.random.integers(-2, 3, (2, CHANNELS, *self.sizes)).astype(np.float32)
        return {"x": x, "rate": np.array(2, np.float32)}


@pytest.mark.parametrize("seed", range(24))
def test_a_random_network_gives_the_same_results(seed):
    network = RandomNetwork(seed)
    model, feeds = network.finish(), network.feeds()
    precision, math = [(None, "strict"), ("bf16", "strict"), (None, "fast")][seed % 3]
    # Fast convolutions may each be 1e-5 off, and a gate could then flip, so they are small here.
    assert_unchanged(
        model, feeds, training=seed % 2 == 0, precision=precision, math=math, tolerance=0
    )


@pytest.mark.parametrize("seed", range(100, 108))
def test_its_gradients_do_too(seed):
    network = RandomNetwork(seed)
    model, feeds = network.finish(), network.feeds()
    results = ortgrad.InferenceSession(model).run(None, feeds)
    feeds |= {
        f"{name}_grad": ints(y.shape) for name, y in zip(("y", "other"), results, strict=True)
    }
    constants = [each.name for each in model.graph.initializer if each.name.startswith("c_")]
    both = ortgrad.gradient(model, ["x", *constants])
    # Ties share a gradient, and sums outgrow float32's integers, so this is not exact.
    assert_unchanged(both, feeds, training=seed % 2 == 0, tolerance=1e-5)


@pytest.mark.filterwarnings("ignore::ortgrad.ConversionWarning")
@pytest.mark.parametrize("seed", range(200, 208))
def test_its_optimized_file_does_too_through_the_function_bodies(seed):
    network = RandomNetwork(seed)
    model, feeds = network.finish(), network.feeds()
    saved = ortgrad.convert(model, math="strict", optimize=True)
    expected = ortgrad.InferenceSession(model, math="strict", threads=1).run(None, feeds)
    # ORT inlines the bodies of the one, and ortgrad has inlined and tidied those of the other.
    for each in (saved, ortgrad.lower(saved)):
        for got, wanted in zip(bare_session(each).run(None, feeds), expected, strict=True):
            assert_close(got, wanted, 0)
