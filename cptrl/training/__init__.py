"""What all learners share: the lifecycle, checkpoints and logging."""
