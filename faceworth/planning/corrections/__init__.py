"""Applying `--corrections` to the listed samples, before they are validated.

    candidates   for each partition: the images and subjects that the table may mean
    resolution   once: the one image and subject of each row, or an error with its number
    application  for each partition: its samples with their new subjects and actions

The blocks are named before, so no stored embedding depends on a correction. No step holds more than the table and one
partition in memory.
"""
