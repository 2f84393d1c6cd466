"""The two residual streams: their formats, their fused kernels, and the checks on their values."""
