"""Decides from recorded runs whether a value is right. Nothing here executes the user's code.

    table = compare(runs, loss_rows)    # one row for each value: ok, differs or not compared
    ruling = judge(table)               # final

`table.py` has the types and `compare.py` the rule. Each other file measures one kind of value.
"""
