"""Finite MDPs: exact values, Q(λ), and LISPR with tables."""
