"""What every command stands on: errors, the terminal, files, ranks and the device."""
