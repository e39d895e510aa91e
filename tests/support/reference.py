"""Every optimizer and option in float64 NumPy, on dense arrays, sharing no code with the package.

A rule is `f(h, s, w, g, t)`: hyper-parameters, a dict of state, weights, gradient and the number
of the update. It returns the new weights and changes `s` for every element; `Reference` then puts
back what was idle.
"""

from types import SimpleNamespace

import numpy as np


def sgd(h, s, w, g, t, momentum=0.0, nesterov=False):
    s["m"] = momentum * s.get("m", 0 * w) - h.rate * g
    return w + (momentum * s["m"] - h.rate * g if nesterov else s["m"])


def adagrad(h, s, w, g, t, initial_accumulator_value=0.1, epsilon=1e-7):
    s["h"] = s.get("h", 0 * w + initial_accumulator_value) + g**2
    root = np.sqrt(s["h"]) + epsilon if h.keras_2 else np.sqrt(s["h"] + epsilon)
    return w - h.rate * g / root


def rowwise_adagrad(h, s, w, g, t, initial_accumulator_value=0.0, epsilon=1e-7):
    mean = np.mean(g**2, axis=tuple(range(1, g.ndim)), keepdims=True)
    s["whole_h"] = s.get("whole_h", initial_accumulator_value) + mean
    return w - h.rate * g / (np.sqrt(s["whole_h"]) + epsilon)


def rmsprop(h, s, w, g, t, rho=0.9, momentum=0.0, epsilon=1e-7, centered=False):
    s["square"] = rho * s.get("square", 0 * w) + (1 - rho) * g**2
    s["mean"] = rho * s.get("mean", 0 * w) + (1 - rho) * g * centered
    spread = s["square"] - s["mean"] ** 2
    outside = h.keras_2 and not momentum
    root = np.sqrt(spread) + epsilon if outside else np.sqrt(spread + epsilon)
    s["m"] = momentum * s.get("m", 0 * w) + h.rate * g / root
    return w - s["m"]


def adam(h, s, w, g, t, beta_1=0.9, beta_2=0.999, epsilon=1e-7, amsgrad=False):
    s["m"] = beta_1 * s.get("m", 0 * w) + (1 - beta_1) * g
    s["v"] = beta_2 * s.get("v", 0 * w) + (1 - beta_2) * g**2
    s["peak"] = np.maximum(s.get("peak", 0 * w), s["v"])
    rate = h.rate * np.sqrt(1 - beta_2**t) / (1 - beta_1**t)
    return w - rate * s["m"] / (np.sqrt(s["peak" if amsgrad else "v"]) + epsilon)


def rowwise_adam(h, s, w, g, t, beta_1=0.9, beta_2=0.999, epsilon=1e-7):
    across = {"axis": tuple(range(1, g.ndim)), "keepdims": True}
    s["m"] = beta_1 * s.get("m", 0 * w) + (1 - beta_1) * g
    s["row_v"] = beta_2 * s.get("row_v", 0) + (1 - beta_2) * np.mean(g**2, **across)
    rate = h.rate * np.sqrt(1 - beta_2**t) / (1 - beta_1**t)
    return w - rate * s["m"] / (np.sqrt(s["row_v"]) + epsilon)


def adamax(h, s, w, g, t, beta_1=0.9, beta_2=0.999, epsilon=1e-7):
    s["m"] = beta_1 * s.get("m", 0 * w) + (1 - beta_1) * g
    s["u"] = np.maximum(beta_2 * s.get("u", 0 * w), abs(g))
    return w - h.rate / (1 - beta_1**t) * s["m"] / (s["u"] + epsilon)


def nadam(h, s, w, g, t, beta_1=0.9, beta_2=0.999, epsilon=1e-7):
    s["m"] = beta_1 * s.get("m", 0 * w) + (1 - beta_1) * g
    s["v"] = beta_2 * s.get("v", 0 * w) + (1 - beta_2) * g**2
    mu = beta_1 * (1 - 0.5 * 0.96 ** ((0.004 if h.keras_2 else 1) * np.arange(1, t + 2)))
    ahead = mu[-1] * s["m"] / (1 - mu.prod()) + (1 - mu[-2]) * g / (1 - mu[:-1].prod())
    return w - h.rate * ahead / (np.sqrt(s["v"] / (1 - beta_2**t)) + epsilon)


def adadelta(h, s, w, g, t, rho=0.95, epsilon=1e-7):
    s["g"] = rho * s.get("g", 0 * w) + (1 - rho) * g**2
    delta = np.sqrt((s.get("delta", 0 * w) + epsilon) / (s["g"] + epsilon)) * g
    s["delta"] = rho * s.get("delta", 0 * w) + (1 - rho) * delta**2
    return w - h.rate * delta


def lion(h, s, w, g, t, beta_1=0.9, beta_2=0.99):
    m = s.get("m", 0 * w)
    s["m"] = beta_2 * m + (1 - beta_2) * g
    return w - h.rate * np.sign(beta_1 * m + (1 - beta_1) * g)


def ftrl(
    h,
    s,
    w,
    g,
    t,
    learning_rate_power=-0.5,
    initial_accumulator_value=0.1,
    l1_regularization_strength=0.0,
    l2_regularization_strength=0.0,
    l2_shrinkage_regularization_strength=0.0,
    beta=0.0,
):
    before = s.get("n", 0 * w + initial_accumulator_value)
    s["n"] = before + g**2
    sigma = (s["n"] ** -learning_rate_power - before**-learning_rate_power) / h.rate
    z = s["z"] = s.get("z", 0 * w) + g + 2 * l2_shrinkage_regularization_strength * w - sigma * w
    curvature = (s["n"] ** -learning_rate_power + beta) / h.rate + 2 * l2_regularization_strength
    return -np.sign(z) * np.maximum(abs(z) - l1_regularization_strength, 0) / curvature


def novograd(
    h, s, w, g, t, beta_1=0.9, beta_2=0.999, epsilon=1e-7, grad_averaging=False, amsgrad=False
):
    first = not s.get("whole_v")
    s["whole_v"] = np.sum(g**2) if first else beta_2 * s["whole_v"] + (1 - beta_2) * np.sum(g**2)
    s["whole_peak"] = max(s.get("whole_peak", 0), s["whole_v"])
    u = g / (np.sqrt(s["whole_peak" if amsgrad else "whole_v"]) + epsilon) + h.decay * w
    if grad_averaging and not first:
        u = u * (1 - beta_1)
    s["m"] = beta_1 * s.get("m", 0 * w) - h.rate * u
    return w + s["m"]


#: For each optimizer: its function, and sets of arguments that between them reach all its kernels.
#: The epsilons are large so that a misplaced one shows.
RULES = {
    "SGD": (sgd, [{}, {"momentum": 0.75}, {"momentum": 0.75, "nesterov": True}]),
    "Adagrad": (adagrad, [{"epsilon": 0.01, "initial_accumulator_value": 0.25}]),
    "RowwiseAdagrad": (rowwise_adagrad, [{"epsilon": 0.01, "initial_accumulator_value": 0.1}]),
    "RMSprop": (
        rmsprop,
        [
            {"rho": 0.875, "epsilon": 0.01, "momentum": momentum, "centered": centered}
            for centered in (False, True)
            for momentum in (0.0, 0.5)
        ],
    ),
    "Adam": (
        adam,
        [{"beta_1": 0.75, "beta_2": 0.875, "epsilon": 0.01, "amsgrad": a} for a in (False, True)],
    ),
    "AdamW": (adam, [{"beta_1": 0.75, "beta_2": 0.875, "weight_decay": 0.125}]),
    "LazyAdam": (adam, [{"beta_1": 0.75, "beta_2": 0.875}]),
    "RowwiseAdam": (rowwise_adam, [{"beta_1": 0.75, "beta_2": 0.875, "epsilon": 0.01}]),
    "Adamax": (adamax, [{"beta_1": 0.75, "beta_2": 0.875, "epsilon": 0.01}]),
    "Nadam": (nadam, [{"beta_1": 0.75, "beta_2": 0.875, "epsilon": 0.01}]),
    "Adadelta": (adadelta, [{"rho": 0.875, "epsilon": 0.01}]),
    "Lion": (lion, [{"beta_1": 0.75, "beta_2": 0.875}]),
    "Ftrl": (
        ftrl,
        [
            {},
            {
                "learning_rate_power": -0.625,
                "l1_regularization_strength": 0.125,
                "l2_regularization_strength": 0.25,
                "l2_shrinkage_regularization_strength": 0.0625,
                "beta": 0.5,
            },
        ],
    ),
    "NovoGrad": (
        novograd,
        [
            {"beta_1": 0.75, "beta_2": 0.875, "epsilon": 0.01, "weight_decay": 0.125},
            {"beta_1": 0.75, "beta_2": 0.5, "grad_averaging": True, "amsgrad": True},
        ],
    ),
}

_OPTIONS = {
    "weight_decay": 0.0,
    "l2": 0.0,
    "clipvalue": None,
    "clipnorm": None,
    "global_clipnorm": None,
    "loss_scale_factor": 1.0,
    "gradient_accumulation_steps": 1,
    "use_ema": False,
    "ema_momentum": 0.99,
    "ema_overwrite_frequency": None,
    "idle_rows": "skip",
}


def densify(gradient, shape):
    """The dense equivalent of a gradient, and a mask of the elements that it touches."""
    if not isinstance(gradient, tuple):
        return np.array(gradient, np.float64), np.ones(shape, bool)
    values, indices, axis = gradient
    dense, touched = np.zeros(shape), np.zeros(shape, bool)
    for position, index in enumerate(indices):
        np.moveaxis(dense, axis, 0)[index] += np.moveaxis(values, axis, 0)[position]
        np.moveaxis(touched, axis, 0)[index] = True
    return dense, touched


def pool(table, bags, weights, combiner, mask_zero, gradient):
    """For lists of ids and of weights: the pooled rows, and the gradients of table and weights."""
    pooled, values, indices, of_weights = [], [], [], []
    for ids, scales, g in zip(bags, weights, gradient, strict=True):
        kept = np.array([not (mask_zero and i == 0) for i in ids], bool)
        rows, w = table[np.array(ids, int)], np.array(scales, np.float64) * kept
        divisor = {"sum": 1.0, "mean": w.sum(), "sqrtn": np.sqrt(w @ w)}[combiner]
        inverse = 1 / divisor if divisor else 0.0
        growth = {"sum": 0 * w, "mean": 1 + 0 * w, "sqrtn": w * inverse}[combiner]
        pooled.append(w @ rows * inverse)
        values += [scale * inverse * g for scale in w[kept]]
        indices += list(np.array(ids, int)[kept])
        of_weights += list(kept * inverse * (rows @ g - growth * (pooled[-1] @ g)))
    width = table.shape[1]
    slices = np.reshape(values, (len(indices), width)), np.array(indices, np.int64), 0
    return np.reshape(pooled, (len(bags), width)), slices, np.array(of_weights)


class Reference:
    def __init__(self, name, weights, learning_rate, keras_2=False, constraint=None, **arguments):
        self.name, self.rate, self.keras_2 = name, learning_rate, keras_2
        self.constraint = constraint
        self.o = SimpleNamespace(**{k: arguments.pop(k, v) or v for k, v in _OPTIONS.items()})
        self.arguments = arguments
        self.weights = [np.array(w, np.float64) for w in weights]
        self.averages = [w.copy() for w in self.weights]
        self.state = [{} for _ in weights]
        self.excluded, self.waiting, self.calls = set(), {}, 0

    def step(self, gradients):
        o = self.o
        for i, gradient in enumerate(gradients):
            if gradient is not None:
                dense, touched = densify(gradient, self.weights[i].shape)
                total, mask = self.waiting.get(i, (0, False))
                self.waiting[i] = total + dense / o.loss_scale_factor, mask | touched
        updates, phase = divmod(self.calls, o.gradient_accumulation_steps)
        if phase == o.gradient_accumulation_steps - 1:
            self._update(updates + 1)
        if o.use_ema:
            keep = o.ema_momentum if updates else 0
            pairs = zip(self.averages, self.weights, strict=True)
            self.averages = [keep * a + (1 - keep) * w for a, w in pairs]
            if o.ema_overwrite_frequency and (updates + 1) % o.ema_overwrite_frequency == 0:
                self.weights = [a.copy() for a in self.averages]
        self.calls += 1

    def _update(self, t):
        o, (waiting, self.waiting) = self.o, (self.waiting, {})
        means = {i: total / o.gradient_accumulation_steps for i, (total, _) in waiting.items()}
        if o.clipvalue:
            means = {i: np.clip(g, -o.clipvalue, o.clipvalue) for i, g in means.items()}
        norms = {i: np.sqrt(np.sum(g**2)) for i, g in means.items()}
        if o.global_clipnorm:
            norms = dict.fromkeys(norms, np.sqrt(sum(norm**2 for norm in norms.values())))
        limit = o.clipnorm or o.global_clipnorm
        for i, g in means.items():
            touched = waiting[i][1] | (o.idle_rows != "skip")
            if touched.any():
                self._move(i, g * limit / max(norms[i], limit) if limit else g, touched, t)

    def _move(self, i, g, touched, t):
        w, state, rule = self.weights[i], self.state[i], RULES[self.name][0]
        rate = self.rate(self.calls) if callable(self.rate) else self.rate
        decay = 0.0 if i in self.excluded else self.o.weight_decay
        h = SimpleNamespace(rate=rate, decay=decay, keras_2=self.keras_2)
        if not state:  # A step that changes nothing gives every slot its initial value.
            rule(h, state, 0 * w, 0 * w, t, **self.arguments)
        new = dict(state)
        decayed = w if rule is novograd else w * (1 - rate * decay)
        moved = rule(h, new, decayed, (g + self.o.l2 * w) * touched, t, **self.arguments)
        moved = moved if self.constraint is None else self.constraint(moved)
        self.weights[i] = np.where(touched, moved, w)
        for key, value in new.items():
            changed = touched
            if key.startswith("row"):
                changed = touched.any(axis=tuple(range(1, w.ndim)), keepdims=True)
            state[key] = value if key.startswith("whole") else np.where(changed, value, state[key])
