"""What releases have offered and stored must keep working."""
