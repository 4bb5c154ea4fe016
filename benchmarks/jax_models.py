"""The workloads in plain JAX, in the layouts that XLA likes: channels last, weights [in, out]."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.workloads import VISCOSITY, Cnn, Gpt, Lstm, Mlp, Pinn, ResNet, initial_weight

EPSILON = 1e-5
MOMENTUM = 0.1


class Net:
    """Layers over dicts of weights and buffers, keyed as in PyTorch. Products run in `dtype`."""

    def __init__(self, weights, buffers, dtype):
        self.weights, self.buffers, self.dtype = weights, dict(buffers), dtype

    @staticmethod
    def initial(loss_of, batch, stored_as, dtype):
        """The weights and buffers that `loss_of` asks for, found by tracing it once."""
        net = _Initialiser(stored_as, dtype)
        jax.eval_shape(lambda: loss_of(net, *batch))
        return jax.device_put((net.weights, net.buffers))

    def weight(self, name, shape, arrange=np.asarray):
        """The parameter that has `shape` in PyTorch, in the layout that `arrange` gives it."""
        return self.weights[name]

    def track(self, name, start, value):
        """Move a running statistic, which began as `start`, towards `value`."""
        self.buffers[name] += MOMENTUM * (value - self.buffers[name])

    def product(self, x, weight):
        return x.astype(self.dtype) @ weight.astype(self.dtype)

    def bias(self, name, size):
        return self.weight(name, (size,)).astype(self.dtype)

    def linear(self, name, x, outputs, arrange=np.transpose):
        weight = self.weight(f"{name}.weight", (outputs, x.shape[-1]), arrange)
        return self.product(x, weight) + self.bias(f"{name}.bias", outputs)

    def dense(self, x, widths, activation):
        for depth, width in enumerate(widths[1:]):
            x = self.linear(2 * depth, activation(x) if depth else x, width)
        return x

    def convolution(self, name, x, outputs, size=3, stride=1, bias=True):
        shape = (outputs, x.shape[-1], size, size)
        weight = self.weight(f"{name}.weight", shape, lambda w: w.transpose(2, 3, 1, 0))
        y = jax.lax.conv_general_dilated(
            x.astype(self.dtype),
            weight.astype(self.dtype),
            window_strides=(stride, stride),
            padding=[(size // 2, size // 2)] * 2,
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
        )
        return y + self.bias(f"{name}.bias", outputs) if bias else y

    def _normalise(self, name, x, mean, variance):
        scale, shift = (self.weight(f"{name}.{part}", x.shape[-1:]) for part in ("weight", "bias"))
        return (x - mean) * (jax.lax.rsqrt(variance + EPSILON) * scale) + shift

    def layer_norm(self, name, x):
        return self._normalise(name, x, x.mean(-1, keepdims=True), x.var(-1, keepdims=True))

    def batch_norm(self, name, x):
        x = _widened(x)
        mean, variance = x.mean((0, 1, 2)), x.var((0, 1, 2))
        count = x.size // mean.size
        self.track(f"{name}.running_mean", 0, mean)
        self.track(f"{name}.running_var", 1, variance * (count / (count - 1)))
        return self._normalise(name, x, mean, variance)


class _Initialiser(Net):
    def __init__(self, stored_as, dtype):
        super().__init__({}, {}, dtype)
        self.stored_as = stored_as

    def weight(self, name, shape, arrange=np.asarray):
        values = np.ascontiguousarray(arrange(initial_weight(name, shape)), self.stored_as)
        self.weights[name] = values
        return jnp.zeros(values.shape, values.dtype)

    def track(self, name, start, value):
        self.buffers[name] = np.full(value.shape, start, self.stored_as)


def _widened(x):
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def _cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(_widened(logits), labels).mean()


def _mlp_output(sizes, net, x):
    return net.dense(x, sizes.widths, jax.nn.relu)


def _mlp(sizes, net, x, y):
    out = _mlp_output(sizes, net, x)
    return _cross_entropy(out, y) if sizes.classify else jnp.square(out - y).mean()


def _cnn(sizes, net, images, labels):
    x, layer, window = images.transpose(0, 2, 3, 1), 0, (1, 2, 2, 1)
    for channels in sizes.channels[1:]:
        x = jax.nn.relu(net.batch_norm(layer + 1, net.convolution(layer, x, channels)))
        x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, window, window, "VALID")
        layer += 4

    def channels_last(weight):
        return weight.reshape(sizes.classes, channels, -1).T.reshape(-1, sizes.classes)

    logits = net.linear(layer + 1, x.reshape(sizes.batch, -1), sizes.classes, channels_last)
    return _cross_entropy(logits, labels)


def _resnet(sizes, net, images, labels):
    def unit(name, x, outputs, size, stride):
        x = net.convolution(f"{name}.0", x, outputs, size, stride, bias=False)
        return net.batch_norm(f"{name}.1", x)

    x = jax.nn.relu(unit(0, images.transpose(0, 2, 3, 1), sizes.channels[0], 7, 2))
    padding = ((0, 0), (1, 1), (1, 1), (0, 0))
    x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)
    for block, (_, outputs, stride) in enumerate(sizes.blocks()):
        hidden = jax.nn.relu(unit(f"3.{block}.first", x, outputs, 3, stride))
        shortcut = unit(f"3.{block}.shortcut", x, outputs, 1, stride) if stride > 1 else x
        x = jax.nn.relu(unit(f"3.{block}.second", hidden, outputs, 3, 1) + shortcut)
    return _cross_entropy(net.linear(6, x.mean((1, 2)), sizes.classes), labels)


def _attention(sizes, qkv):
    parts = qkv.reshape(sizes.batch, sizes.context, 3, sizes.heads, -1)
    q, k, v = parts.transpose(2, 0, 3, 1, 4)
    scores = _widened(q @ k.mT) * q.shape[-1] ** -0.5
    weights = jax.nn.softmax(jnp.where(jnp.tri(sizes.context, dtype=bool), scores, -jnp.inf))
    return (weights.astype(v.dtype) @ v).transpose(0, 2, 1, 3).reshape(-1, sizes.width)


def _gpt_output(sizes, net, tokens):
    width = sizes.width
    table = net.weight("tokens.weight", (sizes.vocabulary, width))
    x = (table[tokens] + net.weight("positions.weight", (sizes.context, width))).reshape(-1, width)
    for block in (f"blocks.{layer}" for layer in range(sizes.layers)):
        qkv = net.linear(f"{block}.qkv", net.layer_norm(f"{block}.norm1", x), 3 * width)
        x += net.linear(f"{block}.project", _attention(sizes, qkv), width)
        hidden = net.linear(f"{block}.up", net.layer_norm(f"{block}.norm2", x), 4 * width)
        x += net.linear(f"{block}.down", jax.nn.gelu(hidden, approximate=True), width)
    x = net.layer_norm("norm", x)
    return net.product(x, table.T) if sizes.tied else net.linear("head", x, sizes.vocabulary)


def _gpt(sizes, net, tokens, targets):
    return _cross_entropy(_gpt_output(sizes, net, tokens), targets.ravel())


def _lstm(sizes, net, x, labels):
    gates = 4 * sizes.hidden
    from_input = net.weight("lstm.weight_ih_l0", (gates, sizes.inputs), np.transpose)
    from_hidden = net.weight("lstm.weight_hh_l0", (gates, sizes.hidden), np.transpose)
    bias = net.bias("lstm.bias_ih_l0", gates) + net.bias("lstm.bias_hh_l0", gates)

    def cell(state, projected):
        h, c = state
        i, f, g, o = jnp.split(_widened(projected + net.product(h, from_hidden)), 4, axis=1)
        c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        return (jax.nn.sigmoid(o) * jnp.tanh(c), c), None

    zeros = jnp.zeros((sizes.batch, sizes.hidden), x.dtype)
    (h, _), _ = jax.lax.scan(cell, (zeros, zeros), net.product(x.swapaxes(0, 1), from_input) + bias)
    return _cross_entropy(net.linear("head", h, sizes.classes), labels)


def _pinn(sizes, net, points):
    def total_u(points):
        u = _widened(net.dense(points, sizes.widths, jnp.tanh))[:, 0]
        return u.sum(), u

    def total_u_x(points):
        first, u = jax.grad(total_u, has_aux=True)(points)
        return first[:, 0].sum(), (u, first)

    second, (u, first) = jax.grad(total_u_x, has_aux=True)(points)
    return jnp.square(first[:, 1] + u * first[:, 0] - VISCOSITY * second[:, 0]).mean()


def twin_of(workload):
    """The loss of `workload`, as a function of `(workload, net, *batch)`."""
    twins = {Mlp: _mlp, Cnn: _cnn, ResNet: _resnet, Gpt: _gpt, Lstm: _lstm, Pinn: _pinn}
    return twins[type(workload)]


def output_of(workload):
    """The model of `workload` without its loss, as a function of `(workload, net, x)`."""
    return {Mlp: _mlp_output, Gpt: _gpt_output}[type(workload)]
