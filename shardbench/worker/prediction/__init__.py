"""The predicted mode: each backend's real code, on tensors that have a size and a device but no storage.

fake_tensors.py gives ops their outputs without computing them, and placement.py makes tensors claim to be on a GPU.
cuda_stub.py and cuda_kernels.py send libraries down their CUDA paths, and allocator.py turns it all into CUDA's own
counters. The patches of torch that this needs are global, so each prediction has its own process.
"""
