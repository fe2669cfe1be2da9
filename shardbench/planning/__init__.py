"""From a scenario, flags and config files to the jobs to run."""
