"""The verl plugin. verl loads `plugin` in the launcher, the driver and every worker."""
