"""Starting ranks, and the devices and process groups that they use."""
