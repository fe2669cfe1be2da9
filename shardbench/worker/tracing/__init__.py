"""The predicted mode: each backend's real code, on tensors that have a size and a device but no storage.

hollow.py gives ops their outputs without computing them, placement.py makes tensors claim to be on a GPU, cuda_stub.py
and cuda_kernels.py send libraries down their CUDA paths, and allocator.py turns it all into CUDA's own counters.
Every patch of torch that prediction needs is in this package. They are global, so each prediction has its own process.
"""
