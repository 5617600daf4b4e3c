"""The differential fuzzer. docs/testing.md describes the method."""
