"""PCA, which diagonalises moments and does not alternate."""
