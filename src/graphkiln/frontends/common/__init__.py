"""What the front ends share: converters' contracts, arguments, and a model's interface."""
