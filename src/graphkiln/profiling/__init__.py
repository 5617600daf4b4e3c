"""Where a model's time goes, and which batch size suits it, by measurement."""
