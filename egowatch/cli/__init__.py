"""The commands. Their modules import nothing heavy until a command runs."""
