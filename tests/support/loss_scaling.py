"""Runs inside a `LossScaleOptimizer`."""

from support import harness
from support.harness import Run

INF = float("inf")


def scaled_run(front, path, name="SGD", weights=([1, 1, 1],), scale=4.0, growth=100, **arguments):
    """A run whose gradients carry the scale, as if from `scale_loss`."""

    def wrap(inner):
        inner = arguments_of_stock(front, name) if stock else inner
        optimizer = front.ours.LossScaleOptimizer(
            inner, initial_scale=scale, dynamic_growth_steps=growth
        )
        optimizer.scale_loss(1.0)
        return optimizer

    stock = arguments.pop("stock", False)
    return Run(front, path, name, weights, wrap=wrap, **arguments)


def arguments_of_stock(front, name):
    return getattr(front.stock, name)(harness.RATE)


def scale_of(optimizer):
    return float((getattr(optimizer, "loss_scale", None) or optimizer.dynamic_scale).numpy())
