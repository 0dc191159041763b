"""Comparing quality measures by their error-versus-discard characteristic (EDC)."""
