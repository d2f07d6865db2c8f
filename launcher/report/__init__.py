"""What a run tells its user: the display and the metrics file."""
