"""The tuner: measures the candidates of each choice, and keeps the winners in the banks."""
