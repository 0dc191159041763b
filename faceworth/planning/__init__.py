"""What a run has to compute, and whether it may start.

`sample_summaries` reduces the listing to what the checks need, `validation` runs the checks of the samples, and `plan`
determines the blocks that remain to be embedded. Each `*_checks` module rejects one kind of mistake before inference.
"""
