"""One file for each `type` that a config can name.

Reading a config imports them all, so they import slow libraries inside their functions.
"""
