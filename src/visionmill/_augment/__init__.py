"""Ops, recipes, plans and the backends that apply them."""
