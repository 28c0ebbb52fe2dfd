"""What a run is asked to do, and what it saw. Plain data that can be pickled."""
