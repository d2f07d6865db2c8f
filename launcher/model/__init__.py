"""Getting a task's model ready to train."""
