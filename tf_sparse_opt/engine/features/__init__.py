"""The options of a step. Each is a `Feature`, which the step calls through the same hooks."""

from tf_sparse_opt.engine.features.accumulation import Accumulation
from tf_sparse_opt.engine.features.averaging import Averaging
from tf_sparse_opt.engine.features.constraints import Constraint
from tf_sparse_opt.engine.features.deferral import Deferral, Flushing
from tf_sparse_opt.engine.features.fading import Fading
from tf_sparse_opt.engine.features.master_weights import MasterWeights
from tf_sparse_opt.engine.update import Feature

#: In the order in which their hooks are called and their state is saved. So a new one goes last.
FEATURES: tuple[type[Feature], ...] = (
    MasterWeights,
    Flushing,
    Deferral,
    Accumulation,
    Averaging,
    Constraint,
    Fading,
)
