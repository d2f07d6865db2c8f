"""From a config to a `Job`. `job.py` lists the phases, and `gacc plan` shares those that allocate nothing."""
