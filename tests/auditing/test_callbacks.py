"""`audit` finds just those callbacks that read a whole table."""

import keras
import pytest

import tf_sparse_opt as tso
from support import harness
from tf_sparse_opt.tables.stores.deferred import DeferredStore
from tf_sparse_opt.tf_compat import tf_views

C, ROWS, DATA = keras.callbacks, 500, harness.table_data(8)


def make(**arguments):
    model = harness.table_model(harness.KERAS_3, ROWS)
    model.compile(tso.Adam(**arguments), "mse", jit_compile=False)
    return model


@pytest.mark.parametrize(
    "callback, cause",
    [
        (lambda: C.ModelCheckpoint("m.keras"), "ModelCheckpoint saves the whole table every epoch"),
        (lambda: C.ModelCheckpoint("m.keras", save_best_only=True), "on each improvement"),
        (lambda: C.BackupAndRestore("backup", save_freq=2), "table every 2 steps"),
        (lambda: C.EarlyStopping(restore_best_weights=True), "copies the whole table"),
        (C.SwapEMAWeights, "swaps the whole table"),
        (lambda: C.BackupAndRestore("backup", save_freq=False), "table every step"),
        (C.EarlyStopping, None),
        (C.ReduceLROnPlateau, None),
    ],
)
def test_a_finding_is_a_read_that_fit_really_makes(callback, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, callbacks = make(use_ema=callback is C.SwapEMAWeights, idle_rows="skip"), [callback()]
    findings = tso.audit(model, *DATA, callbacks=callbacks)
    assert [(cause in f.cause, f.bytes_per_step, f.bytes_per_call) for f in findings] == (
        [(True, 0, ROWS * 16)] if cause else []
    )
    tf_views.view_eagerly(model.weights[0].value)  # So that eager reads pass the guard too.
    reads, dense = [], DeferredStore.dense
    monkeypatch.setattr(DeferredStore, "dense", lambda *given: reads.append(1) or dense(*given))
    model.fit(*DATA, batch_size=4, validation_data=DATA, callbacks=callbacks, verbose=0)
    assert bool(reads) == bool(cause)


def test_tensorboard_and_the_order_of_findings(tmp_path):
    board = C.TensorBoard(tmp_path, histogram_freq=1, embeddings_freq=5)
    model = harness.table_model(harness.KERAS_3, ROWS)
    model.compile("adam", "mse")
    findings = tso.audit(model, *DATA, C.CallbackList([board]))
    assert [finding.fix for finding in findings][1:] == [
        "Pass histogram_freq=0.",
        "Pass embeddings_freq=0.",
    ]
    assert "8.0 kB a call" in str(findings) and findings[2].cause.endswith("every 5 epochs")
    quiet = [C.TensorBoard(tmp_path), [tso.callbacks.IncrementalCheckpoint(tmp_path)]]
    assert tso.audit(make(), *DATA, quiet) == []
    with pytest.raises(TypeError, match="must be Keras 3 callbacks"):
        tso.audit(model, *DATA, [C.EarlyStopping])
