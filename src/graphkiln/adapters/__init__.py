"""What stands between another library's interface and the compiler."""
