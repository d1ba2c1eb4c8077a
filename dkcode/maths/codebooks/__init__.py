"""Codebooks: the sets from which a row's code is taken."""
