"""Moving pixels and labels through a chain of geometric moves."""
