"""The intermediate representation: sizes, scalar expressions, tensors and graphs."""
