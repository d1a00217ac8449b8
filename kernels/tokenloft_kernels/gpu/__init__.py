"""The back ends for NVIDIA GPUs: our own Triton kernels, FlashAttention, and CUDA graphs over either."""
