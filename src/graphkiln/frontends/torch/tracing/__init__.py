"""From a `torch.nn.Module` to a `Program`, through `torch.export`."""
