"""From a config to a `Job`, in four phases: describe, lay out, allocate, fill."""
