"""CP-AAN: Gao et al., Low-shot Learning via Covariance-Preserving Adversarial Augmentation Networks, 2018."""
