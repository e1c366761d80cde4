"""Every copy between the host and an accelerator.

- `results` brings tensors to the host. The training thread starts the copy, and any thread reads.
- `pinned` has the page-locked buffers in which the copies from a CUDA GPU arrive.
- `placement` takes tensors from the host to a device, and knows which devices have float64.

Only on CUDA, which includes ROCm, are these copies asynchronous. Any other accelerator is used from
the calling thread alone, which waits for it: on Apple's MPS, a second thread can abort the process.

Neither torch nor NumPy is imported: a caller who holds a tensor has loaded torch already.
"""
