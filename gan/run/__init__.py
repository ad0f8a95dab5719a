"""What a run leaves behind: its folder, checkpoints, records, samples and scores."""
