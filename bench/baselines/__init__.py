"""What a user would write without this package, each in a few lines of torch."""
