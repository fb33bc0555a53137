"""Reproductions of the papers' figures and tables. Only `shotcaller study` imports this package."""
