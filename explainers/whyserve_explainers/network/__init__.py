"""Dense layers as arrays: activations, decision rules, and unit selection and merging."""
