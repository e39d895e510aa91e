"""One `Table` for a variable and its copies, which leaves the variable alone."""

import gc
import weakref

import tensorflow as tf

import tf_sparse_opt as tso
from tf_sparse_opt.tables.table import Table


def test_the_copies_of_a_variable_share_one_table(mirrored):
    with mirrored.scope():
        variable, other = tf.Variable([1.0]), tf.Variable([1.0])
    tables = {Table.of(each) for each in (variable, *variable.values)}
    assert len(tables) == 1 and Table.of(other) not in tables


def test_a_variable_that_is_an_argument_of_a_function():
    read = tf.function(lambda variable: tso.gather(variable, [1]))
    assert [float(read(tf.Variable([0.0, x]))[0]) for x in (1.0, 2.0)] == [1, 2]


def test_a_table_neither_marks_its_variable_nor_outlives_it():
    variable = tf.Variable([1.0, 2.0])
    before = set(vars(variable))
    tso.gather(variable, [0])
    assert Table.of(variable).state.by_rows and set(vars(variable)) == before
    references = [weakref.ref(variable), weakref.ref(Table.of(variable))]
    del variable
    gc.collect()
    assert [reference() for reference in references] == [None, None]
