"""Fitted models: frozen values that encode, decode and measure blocks of rows."""
