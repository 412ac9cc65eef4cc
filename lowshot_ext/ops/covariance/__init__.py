"""Covariance matrices, the Ky Fan norm and covariance distances."""
