"""The options that every optimizer shares."""

from hypothesis import strategies as st

EMA = {"use_ema": True, "ema_momentum": 0.75}
OPTIONS = {
    "weight_decay": {"weight_decay": 0.25},
    "l2": {"l2": 0.25},
    "clipvalue": {"clipvalue": 0.5},
    "clipnorm": {"clipnorm": 0.5},
    "global_clipnorm": {"global_clipnorm": 0.5},
    "loss_scale_factor": {"loss_scale_factor": 4.0},
    "accumulation": {"gradient_accumulation_steps": 3},
    "ema": EMA,
    "ema_overwrite": {**EMA, "ema_overwrite_frequency": 3},
    "update": {"idle_rows": "update"},
    "together": {
        **EMA,
        "ema_overwrite_frequency": 2,
        "gradient_accumulation_steps": 2,
        "global_clipnorm": 0.5,
        "weight_decay": 0.25,
        "l2": 0.25,
    },
}


@st.composite
def drawn_options(draw):
    groups = [
        ["weight_decay"],
        ["l2"],
        ["clipvalue", "clipnorm", "global_clipnorm"],
        ["loss_scale_factor"],
        ["accumulation"],
        ["ema", "ema_overwrite"],
        ["update"],
    ]
    chosen = [draw(st.sampled_from([None, *group])) for group in groups]
    return {key: value for name in chosen if name for key, value in OPTIONS[name].items()}
