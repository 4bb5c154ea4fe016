"""A training step in each framework: forward, backward, clipping, AdamW, and the loss as a float.

A runner takes a workload and the name of a dtype, and returns `(step, batches)`, to be called as
`step(*batch)`. It imports its framework itself, so that a process pays for only one.
"""

import functools
import importlib

import numpy as np

from benchmarks.workloads import initial_weight

LEARNING_RATE = 1e-3
WEIGHT_DECAY = 1e-2
MAX_GRAD_NORM = 1.0

#: For each `--dtype`, that of the weights and data. bfloat16 is autocast over float32 weights.
STORED_AS = {"float32": "float32", "float64": "float64", "bfloat16": "float32"}


def initialise(lib, model):
    with lib.no_grad():
        for name, parameter in model.named_parameters():
            parameter.copy_(lib.from_numpy(initial_weight(name, tuple(parameter.shape))))


def initial_model(lib, workload, dtype="float32"):
    model = workload.model(lib).to(getattr(lib, STORED_AS[dtype]))
    initialise(lib, model)
    return model


class Training:
    """What Treadle and PyTorch have in common. `lib` is one of the two."""

    def __init__(self, lib, workload, dtype):
        self.lib = lib
        self.model = initial_model(lib, workload, dtype)
        self.optimizer = lib.optim.AdamW(
            self.model.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True
        )
        self.batches = [
            tuple(map(lib.tensor, batch)) for batch in workload.batches(STORED_AS[dtype])
        ]
        self.loss_fn = _loss_fn(lib, workload, self.model, autocast=dtype == "bfloat16")

    def loop(self, loss_fn):
        """The step as one writes it by hand."""
        optimizer, parameters = self.optimizer, list(self.model.parameters())
        clip = self.lib.nn.utils.clip_grad_norm_

        def step(*batch):
            optimizer.zero_grad()
            loss = loss_fn(*batch)
            loss.backward()
            clip(parameters, MAX_GRAD_NORM, foreach=True)
            optimizer.step()
            return loss.item()

        return step


def _loss_fn(lib, workload, model, autocast):
    def loss_fn(*batch):
        return workload.loss(lib, model, *batch)

    def autocast_loss_fn(*batch):
        with lib.autocast("cpu", dtype=lib.bfloat16):
            return loss_fn(*batch)

    return autocast_loss_fn if autocast else loss_fn


def eager(library, workload, dtype):
    training = Training(importlib.import_module(library), workload, dtype)
    return training.loop(training.loss_fn), training.batches


def captured(workload, dtype):
    import treadle

    training = Training(treadle, workload, dtype)
    train = treadle.capture_step(training.loss_fn, training.optimizer, max_grad_norm=MAX_GRAD_NORM)
    return lambda *batch: train(*batch).loss.item(), training.batches


def torch_compiled(workload, dtype):
    import torch

    training = Training(torch, workload, dtype)
    return training.loop(torch.compile(training.loss_fn, dynamic=False)), training.batches


def jax_jitted(workload, dtype):
    import jax
    import optax

    from benchmarks.jax_models import Net, twin_of

    jax.config.update("jax_enable_x64", dtype == "float64")
    # The loss is read after each step, so handing the step to another thread only adds a wait.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    batches = jax.device_put(workload.batches(STORED_AS[dtype]))
    loss_of = functools.partial(twin_of(workload), workload)
    optimizer = optax.chain(
        optax.clip_by_global_norm(MAX_GRAD_NORM),
        optax.adamw(LEARNING_RATE, weight_decay=WEIGHT_DECAY),
    )
    weights, buffers = Net.initial(loss_of, batches[0], STORED_AS[dtype], dtype)
    # A flat list is cheaper to pass than a tree of named tuples.
    state, structure = jax.tree.flatten((weights, buffers, optimizer.init(weights)))

    def objective(weights, buffers, batch):
        net = Net(weights, buffers, dtype)
        return loss_of(net, *batch), net.buffers

    @functools.partial(jax.jit, donate_argnums=0)
    def update(state, batch):
        weights, buffers, moments = jax.tree.unflatten(structure, state)
        differentiated = jax.value_and_grad(objective, has_aux=True)
        (loss, buffers), grads = differentiated(weights, buffers, batch)
        changes, moments = optimizer.update(grads, moments, weights)
        return jax.tree.leaves((optax.apply_updates(weights, changes), buffers, moments)), loss

    def step(*batch):
        nonlocal state
        state, loss = update(state, batch)
        return np.asarray(loss).item()  # the quickest way; float(loss) costs 3 us more

    return step, batches


OURS = {"treadle": captured, "treadle-eager": functools.partial(eager, "treadle")}
PEERS = {
    "torch": functools.partial(eager, "torch"),
    "torch-compile": torch_compiled,
    "jax": jax_jitted,
}
RUNNERS = OURS | PEERS


def library_of(runner):
    """The module `treadle` or `torch`, for a runner that uses one of them."""
    return importlib.import_module(runner.partition("-")[0])


def predictor(runner, workload):
    """`(predict, batches)`, where `predict(*batch)` is the model's output as a NumPy array."""
    inputs = [batch[:1] for batch in workload.batches("float32")]
    if runner == "jax":
        return _jax_predictor(workload, inputs)
    lib = library_of(runner)
    model = initial_model(lib, workload).eval()
    if runner == "treadle":
        model = lib.capture(model)
    elif runner == "torch-compile":
        model = lib.compile(model, dynamic=False)
    return lambda x: model(x).numpy(), [(lib.tensor(x),) for (x,) in inputs]


def _jax_predictor(workload, inputs):
    import jax

    from benchmarks.jax_models import Net, output_of

    jax.config.update("jax_cpu_enable_async_dispatch", False)
    model = functools.partial(output_of(workload), workload)
    weights, buffers = Net.initial(model, inputs[0], "float32", "float32")
    predict = jax.jit(lambda weights, x: model(Net(weights, buffers, "float32"), x))
    return lambda x: np.asarray(predict(weights, x)), jax.device_put(inputs)
