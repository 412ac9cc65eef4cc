"""Ortho-Shot: Osahor and Nasrabadi, Low Displacement Rank Regularization with Data Augmentation, 2022."""
