"""Saving and resuming from several workers together. docs/workers.md has the rules.

A save needs no collective. Worker 0, the leader, commits as a single writer does:

    1. The leader writes a call, with the prefix and the digests of what is compared.
    2. Each other worker flushes its data file, with its copy of each tensor whose digest differs.
       Then it writes a receipt with its offsets and checksums, or with its error.
    3. The leader checks that the receipts cover every tensor, and writes the index and a verdict.
       After a failure it calls again under a new name.
    4. The others read the verdict and delete their receipts. If the leader is lost, they go by
       the index.

A failed attempt keeps its `.pending` until the next commit, since a late worker may still write.
"""
