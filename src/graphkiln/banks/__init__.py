"""Knowledge banks: finding, reading and writing what the tuner has learnt."""
