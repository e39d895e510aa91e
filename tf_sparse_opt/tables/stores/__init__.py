"""The stores: each knows one way in which a table's rows can lie, and reads them from there."""
