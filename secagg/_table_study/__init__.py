"""A whole study on tables in one process, and its model applied to new rows.

`study.train_on_tables` and `prediction.predict_table` are the ways in. They import torch only once
the tables are read, so that a mistake in a file shows at once.
"""
