"""Runs that torchrun or srun has started, with one shardbench process for each rank, on any number of nodes.

Rank 0's process is the leader. It runs the comparison as it would alone, but hands the other ranks' launches to their
own processes, the followers. They talk through files under --out, so that folder must be shared.
"""
