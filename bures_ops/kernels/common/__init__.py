"""What every kernel uses: launching, tile sizes, loads and products."""
