"""The operand handling of `convlib.ops`, and its gradients."""
