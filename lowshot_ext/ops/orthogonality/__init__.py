"""The self-convolution orthogonality penalty."""
