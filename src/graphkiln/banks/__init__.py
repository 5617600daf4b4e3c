"""Banks of tuning records: finding, reading and writing them."""
