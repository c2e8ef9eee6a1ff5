"""Settings, each defined once and shared by the commands, config files and Python calls."""
