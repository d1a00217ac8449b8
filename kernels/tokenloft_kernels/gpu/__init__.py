"""The back ends for NVIDIA cards: our own Triton kernels, FlashAttention, and CUDA graphs over either."""
