"""Speed, as ratios to stock nova measured in the same run."""
